// PyTorch's graph JSON, all that is done with a program that it accepts, and writing it back.
#include "exercise.h"
#include "formats/pt2/source.h"
#include "refold/graph/fold.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace refold;
  Context context;
  FakeMode mode(context);
  try {
    const Program folded = exercise(pt2::read_json(pt2::PaddedText(as_text(data, size)), mode,
                                                   std::make_shared<detail::ProgramSource>()));
    pt2::write_json(folded);
    pt2::write_json(inline_calls(folded));
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
