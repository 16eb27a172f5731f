// Replaces the global `operator new` with one that counts.
#include "allocation_counter.h"

#include <cstdlib>
#include <new>

namespace {
thread_local size_t allocations_on_this_thread = 0;
}  // namespace

size_t refold::testing::allocation_count() { return allocations_on_this_thread; }

// ThreadSanitizer lets nothing replace its own, and runs no test that counts.
#ifndef REFOLD_THREAD_SANITIZER
// The sanitizers replace each form separately, so each is defined here to keep the pairs matched.
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations_on_this_thread;
  return std::malloc(size == 0 ? 1 : size);
}
void* operator new(size_t size) {
  if (void* memory = operator new(size, std::nothrow)) return memory;
  throw std::bad_alloc();
}
void* operator new[](size_t size) { return operator new(size); }
void* operator new[](size_t size, const std::nothrow_t& tag) noexcept {
  return operator new(size, tag);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
void operator delete[](void* memory) noexcept { std::free(memory); }
void operator delete[](void* memory, size_t /*size*/) noexcept { std::free(memory); }
#endif
