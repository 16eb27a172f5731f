// Names an exception's type through the C++ ABI.
#include "exception_text.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>
#include <typeinfo>

#include "refold/logging/foreign_error.h"

namespace refold::detail {
namespace {

std::string type_being_handled() {
  const std::type_info* type = abi::__cxa_current_exception_type();
  if (type == nullptr) return "unknown";
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : type->name();
}

}  // namespace

ExceptionText exception_text(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const ForeignError& foreign) {
    return {foreign.type, foreign.what()};
  } catch (const std::exception& standard) {
    return {type_being_handled(), standard.what()};
  } catch (...) {
    return {type_being_handled(), "an exception that is not a std::exception"};
  }
}

}  // namespace refold::detail
