foreach(example front_end own_ir trace tutorial)
  refold_add_program(example_${example} ${example}.cpp)
  target_link_libraries(example_${example} PRIVATE refold::refold)
endforeach()
