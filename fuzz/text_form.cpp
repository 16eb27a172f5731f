// The text form, and all that is done with a program that it accepts.
#include "refold/graph/text_form.h"

#include "exercise.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace refold;
  Context context;
  FakeMode mode(context);
  try {
    exercise(parse_program(as_text(data, size), mode));
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
