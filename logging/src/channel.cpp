// The table of channels and aliases, and the log spec that sets their levels.
#include "refold/logging/channel.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "emit.h"
#include "refold/logging/error.h"

namespace refold {

namespace channels {
constinit Channel hierarchical_compile(
    "hierarchical_compile",
    "bodies installed and reused, why a body is new, and calls that bypassed the cache",
    Level::detail);
constinit Channel cache("cache", "the dispatch cache's statistics, at exit", Level::info);
constinit Channel guards("guards", "shape guards, and the guards of each compile", Level::info);
constinit Channel ops("ops", "each operator call", Level::info);
constinit Channel recompiles("recompiles", "why a function was compiled again", Level::info);
}  // namespace channels

namespace {

struct LogSpecItem {
  char sign;  // '+', '-' or none.
  std::string name;
};

struct LogSpec {
  std::vector<LogSpecItem> items;
  bool help = false;
};

LogSpec parse_log_spec(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  LogSpec spec;
  while (!text.empty()) {
    std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), item.size() + 1));
    item.remove_prefix(std::min(item.size(), item.find_first_not_of(blanks)));
    if (item.empty()) continue;
    item = item.substr(0, item.find_last_not_of(blanks) + 1);
    const char sign = item[0] == '+' || item[0] == '-' ? item[0] : '\0';
    if (sign != '\0') item.remove_prefix(1);
    if (item == "help") {
      spec.help = true;
    } else {
      spec.items.push_back({sign, std::string(item)});
    }
  }
  return spec;
}

bool is_log_name(std::string_view name) {
  constexpr std::string_view allowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.";
  return !name.empty() && name.find_first_not_of(allowed) == std::string_view::npos;
}

void emit_log_help() {
  const std::string help = log_help();
  for (std::size_t start = 0, end = 0; start < help.size(); start = end + 1) {
    end = help.find('\n', start);
    detail::emit_line({}, Level::info, std::string_view(help).substr(start, end - start));
  }
}

}  // namespace

class detail::ChannelRegistry {
 public:
  // Never destroyed, so that destructors of other statics can log.
  static ChannelRegistry& instance() {
    static auto* const registry = new ChannelRegistry;
    return *registry;
  }

  Channel& add_channel(std::string_view name, std::string_view description, Level level_when_on) {
    const std::lock_guard lock(mutex_);
    auto& [stored_name, entry] = add_name(name, description);
    Channel& channel = owned_.emplace_back(stored_name, entry.description, level_when_on);
    entry.channels = {&channel};
    channels_.push_back(&channel);
    apply_spec();
    return channel;
  }

  void add_alias(std::string_view name, std::string_view description,
                 const std::vector<std::string>& members) {
    const std::lock_guard lock(mutex_);
    std::vector<Channel*> channels;
    for (const std::string& member : members) {
      if (!names_.contains(member)) throw UsageError(unknown_name(member));
      const std::vector<Channel*>& more = names_.at(member).channels;
      channels.insert(channels.end(), more.begin(), more.end());
    }
    const std::string text = fmt::format("{} ({})", description, fmt::join(members, ", "));
    add_name(name, text).second.channels = std::move(channels);
    apply_spec();
  }

  void set_spec(LogSpec spec) {
    const std::lock_guard lock(mutex_);
    if (const std::string fault = fault_in(spec); !fault.empty()) throw UsageError(fault);
    spec_ = std::move(spec);
    apply_spec();
  }

  struct Unsaid {
    std::string fault;
    bool help = false;
  };

  // What REFOLD_LOGS has left to say. Only the first caller gets it.
  Unsaid take_unsaid() {
    const std::lock_guard lock(mutex_);
    if (std::exchange(environment_settled_, true)) return {};
    const std::string fault = fault_in(spec_);
    return {fault.empty() ? fault : "REFOLD_LOGS: " + fault, spec_.help};
  }

  std::string help() {
    const std::lock_guard lock(mutex_);
    std::string text =
        "A log spec is a comma-separated list of name (on), +name (in detail) and -name (errors "
        "only):\n";
    for (const auto& [name, entry] : names_) {
      text += fmt::format("  {:<22} {}\n", name, entry.description);
    }
    return text;
  }

 private:
  struct Entry {
    std::string description;
    std::vector<Channel*> channels;
  };
  using Names = std::map<std::string, Entry, std::less<>>;

  ChannelRegistry()
      : channels_{&channels::hierarchical_compile, &channels::cache, &channels::guards,
                  &channels::ops, &channels::recompiles} {
    for (Channel* channel : channels_) {
      add_name(channel->name_, channel->description_).second.channels = {channel};
    }
    add_name("all", "every channel");
    if (const char* text = std::getenv("REFOLD_LOGS")) spec_ = parse_log_spec(text);
    apply_spec();
  }

  Names::value_type& add_name(std::string_view name, std::string_view description) {
    if (!is_log_name(name)) {
      throw UsageError(fmt::format("log name '{}' must be made of letters, digits, '_' and '.'",
                                   printable(name)));
    }
    if (name == "help" || names_.contains(name)) {
      throw UsageError(fmt::format("log name '{}' is already taken", name));
    }
    return *names_.emplace(name, Entry{printable(description), {}}).first;
  }

  std::string unknown_name(std::string_view name) const {
    std::string message =
        fmt::format("unknown log name '{}'; the valid names are", printable(name));
    for (const auto& entry : names_) message += fmt::format(" {},", entry.first);
    return message + " and help";
  }

  std::string fault_in(const LogSpec& spec) const {
    for (const LogSpecItem& item : spec.items) {
      if (!names_.contains(item.name)) return unknown_name(item.name);
    }
    return {};
  }

  // One store for each channel, so that one which stays on loses no line of another thread's.
  void apply_spec() {
    names_.at("all").channels = channels_;
    for (Channel* channel : channels_) {
      Level level = Level::warning;
      for (const auto& [sign, name] : spec_.items) {
        const auto entry = names_.find(name);
        if (entry == names_.end() || std::ranges::count(entry->second.channels, channel) == 0) {
          continue;
        }
        level = channel->level_when_on_;
        if (sign != '\0') level = sign == '+' ? Level::detail : Level::error;
      }
      channel->level_.store(level, std::memory_order_relaxed);
    }
  }

  std::mutex mutex_;
  std::vector<Channel*> channels_;
  std::deque<Channel> owned_;
  Names names_;
  LogSpec spec_;
  bool environment_settled_ = false;
};

namespace {

// Runs before other statics, so that they see the levels of REFOLD_LOGS.
[[gnu::constructor(101)]] void read_logs_environment() {
  detail::ChannelRegistry::instance();
  std::atexit(detail::settle_logs_environment);
}

}  // namespace

void Channel::write(Level level, std::string_view message) const {
  if (enabled(level)) detail::emit_line(name_, level, message);
}

Channel& register_channel(std::string_view name, std::string_view description,
                          Level level_when_on) {
  return detail::ChannelRegistry::instance().add_channel(name, description, level_when_on);
}

void register_log_alias(std::string_view name, std::string_view description,
                        const std::vector<std::string>& members) {
  detail::ChannelRegistry::instance().add_alias(name, description, members);
}

void set_logs(std::string_view spec) {
  detail::settle_logs_environment();
  const LogSpec parsed = parse_log_spec(spec);
  detail::ChannelRegistry::instance().set_spec(parsed);
  if (parsed.help) emit_log_help();
}

std::string log_help() { return detail::ChannelRegistry::instance().help(); }

void check_logs_environment() {
  const auto [fault, help] = detail::ChannelRegistry::instance().take_unsaid();
  if (!fault.empty()) throw UsageError(fault);
  if (help) emit_log_help();
}

void warn(std::string_view message) { detail::emit_line({}, Level::warning, message); }

void detail::settle_logs_environment() {
  try {
    check_logs_environment();
  } catch (const UsageError& error) {
    warn(error.what());
  }
}

void detail::write_formatted(const Channel& channel, Level level, fmt::string_view format,
                             fmt::format_args args) {
  emit_line(channel.name(), level, fmt::vformat(format, args));
}

}  // namespace refold
