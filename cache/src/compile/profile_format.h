// What the directory store needs to know of the stored form of a profile.
#pragma once

#include "refold/logging/error.h"

namespace refold::detail {

/// The profile is of a later version. It is not damaged, so it must be left as it is.
class NewerProfileError : public FormatError {
 public:
  using FormatError::FormatError;
};

}  // namespace refold::detail
