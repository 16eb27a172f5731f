// The stored form of a profile.
#include "refold/cache/profile.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "compile/profile_format.h"
#include "refold/logging/printable.h"

namespace refold {
namespace {

constexpr std::string_view profile_format_name = "refold-profile";

// Null if `object` is no object, or lacks the key.
const nlohmann::json& profile_member(const nlohmann::json& object, const char* key) {
  static const nlohmann::json absent;
  const auto found = object.find(key);
  return found == object.end() ? absent : *found;
}

void require_of_profile(bool condition, std::string_view fault) {
  if (!condition) throw FormatError(fmt::format("not a valid profile: {}", printable(fault)));
}

}  // namespace

void Profile::merge(const Profile& other) {
  for (const auto& [key, sources] : other.dynamic_sizes) {
    dynamic_sizes[key].insert(sources.begin(), sources.end());
  }
}

std::string Profile::serialize() const {
  nlohmann::json functions = nlohmann::json::object();
  for (const auto& [key, sources] : dynamic_sizes) functions[key]["dynamic"] = sources;
  const nlohmann::json document{
      {"format", profile_format_name}, {"version", version}, {"functions", functions}};
  return document.dump(2, ' ', true, nlohmann::json::error_handler_t::replace) + '\n';
}

Profile Profile::parse(std::string_view text) {
  const auto document = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  require_of_profile(!document.is_discarded(), "it is not JSON");
  const auto* format = profile_member(document, "format").get_ptr<const std::string*>();
  require_of_profile(format != nullptr && *format == profile_format_name,
                     "its 'format' is not 'refold-profile'");
  const nlohmann::json& stated = profile_member(document, "version");
  require_of_profile(stated.is_number_unsigned() && stated.get<uint64_t>() > 0,
                     "its 'version' is not a positive integer");
  if (stated.get<uint64_t>() > version) {
    throw detail::NewerProfileError(
        fmt::format("the profile has version {}, and this refold reads up to version {}",
                    stated.get<uint64_t>(), version));
  }
  const nlohmann::json& functions = profile_member(document, "functions");
  require_of_profile(functions.is_object(), "its 'functions' is not an object");

  Profile profile;
  for (const auto& function : functions.items()) {
    const std::string fault =
        fmt::format("'dynamic' of '{}' is not a list of names", function.key());
    const nlohmann::json& sources = profile_member(function.value(), "dynamic");
    require_of_profile(sources.is_array(), fault);
    std::set<std::string>& dynamic = profile.dynamic_sizes[function.key()];
    for (const nlohmann::json& source : sources) {
      require_of_profile(source.is_string(), fault);
      dynamic.insert(source.get<std::string>());
    }
  }
  return profile;
}

}  // namespace refold
