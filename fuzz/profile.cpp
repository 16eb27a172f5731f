// Stored profiles. One that parses must survive being stored again.
#include "refold/cache/profile.h"

#include "exercise.h"
#include "refold/logging/error.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace refold;
  Profile profile;
  try {
    profile = Profile::parse(as_text(data, size));
  } catch (const FormatError&) {
    return 0;
  }
  REFOLD_CHECK(Profile::parse(profile.serialize()) == profile);
  return 0;
}
