// The trace file: when it is created, what it is called, and the framing of a record in it.
#include "refold/logging/trace.h"

#include <fmt/format.h>
#include <md5.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <charconv>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <map>
#include <mutex>
#include <random>
#include <vector>

#include "exception_text.h"
#include "file_descriptor.h"
#include "refold/logging/channel.h"
#include "trace_records.h"

namespace refold {
namespace {

constinit std::atomic<bool> tracing{false};

std::optional<std::uint32_t> rank_from_environment() {
  const char* variable = std::getenv("RANK");
  const std::string_view text = variable != nullptr ? variable : "";
  std::uint32_t rank = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), rank);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return rank;
}

std::string glog_prefix() {
  std::timespec now{};
  std::timespec_get(&now, TIME_UTC);
  std::tm local{};
  ::localtime_r(&now.tv_sec, &local);
  return fmt::format("V{:02}{:02} {:02}:{:02}:{:02}.{:06} {} refold:0] ", local.tm_mon + 1,
                     local.tm_mday, local.tm_hour, local.tm_min, local.tm_sec, now.tv_nsec / 1000,
                     static_cast<pid_t>(::syscall(SYS_gettid)));
}

// The end of a record from its checksum on. Each payload line starts with a tab and keeps no
// control character but tabs, so no text can pass for a record.
std::string framed_payload(std::string_view payload) {
  std::string checked;
  std::string lines = "\t";
  while (!payload.empty()) {
    const std::string_view piece = payload.substr(0, payload.find_first_of("\n\t"));
    const std::string_view separator = payload.substr(piece.size(), 1);
    const std::string shown = printable(piece).append(separator);
    checked += shown;
    lines += shown;
    if (separator == "\n") lines += '\t';
    payload.remove_prefix(piece.size() + separator.size());
  }
  std::array<char, MD5_DIGEST_STRING_LENGTH> digest{};
  ::MD5Data(reinterpret_cast<const std::uint8_t*>(checked.data()), checked.size(), digest.data());
  return fmt::format(", \"has_payload\": \"{}\"}}\n{}\n", digest.data(), lines);
}

class TraceFile {
 public:
  // Never destroyed, so that destructors of other statics can trace.
  static TraceFile& instance() {
    static auto* const file = new TraceFile;
    return *file;
  }

  void set_directory(const std::string& directory) {
    const std::lock_guard lock(mutex_);
    close();
    directory_ = directory;
    tracing.store(!directory.empty(), std::memory_order_relaxed);
  }

  void set_rank(std::optional<std::uint32_t> rank) {
    const std::lock_guard lock(mutex_);
    if (std::exchange(rank_, rank) != rank) close();
  }

  std::string path() {
    const std::lock_guard lock(mutex_);
    return path_;
  }

  // Runs `step`, which may call `number_of` and `put`, with the file open and to itself.
  void write(const std::function<void()>& step) {
    std::unique_lock lock(mutex_);
    if (!trace_enabled()) return;
    try {
      // A forked child must not interleave its records with its parent's.
      if (!file_ || process_ != ::getpid()) open();
      step();
    } catch (const std::system_error& error) {
      tracing.store(false, std::memory_order_relaxed);
      const std::string message = fmt::format("cannot write a trace in {}: {}; tracing is now off",
                                              directory_, error.code().message());
      close();
      lock.unlock();
      warn(message);
    }
  }

  std::size_t number_of(const std::string& source_file) {
    const auto [entry, is_new] = source_files_.emplace(source_file, source_files_.size());
    if (is_new)
      put("str", fmt::format("[{}, {}]", detail::json_string(source_file), entry->second));
    return entry->second;
  }

  void put(std::string_view kind, std::string_view metadata, std::string_view ending = "}\n") {
    std::string record = fmt::format("{}{{\"{}\": {}", glog_prefix(), kind, metadata);
    const auto add = [&](std::string_view name, std::optional<std::uint32_t> value) {
      if (value) record += fmt::format(", \"{}\": {}", name, *value);
    };
    const CompileId id = current_compile_id();
    add("rank", rank_);
    add("compiled_autograd_id", id.compiled_autograd_id);
    add("frame_id", id.frame_id);
    add("frame_compile_id", id.frame_compile_id);
    add("attempt", id.attempt);
    file_->write_all(record.append(ending));
  }

 private:
  void close() {
    file_.reset();
    path_.clear();
    source_files_.clear();
  }

  void open() {
    close();
    std::filesystem::create_directories(directory_);
    const std::string stem = (std::filesystem::path(directory_) / "dedicated_log_torch_trace")
                                 .string()
                                 .append(rank_ ? fmt::format("_rank_{}", *rank_) : "");
    for (bool plain = rank_.has_value(); !file_; plain = false) {
      path_ = plain ? stem + ".log" : fmt::format("{}_{:08x}.log", stem, std::random_device()());
      try {
        file_.emplace(path_, O_WRONLY | O_CREAT | O_EXCL);
      } catch (const std::system_error& error) {
        if (error.code() != std::errc::file_exists) throw;
      }
    }
    process_ = ::getpid();
  }

  std::mutex mutex_;
  std::string directory_;
  std::optional<std::uint32_t> rank_ = rank_from_environment();
  std::optional<detail::FileDescriptor> file_;
  std::string path_;
  pid_t process_ = 0;
  std::map<std::string, std::size_t> source_files_;
};

// Runs before other statics, so that they see REFOLD_TRACE.
[[gnu::constructor(102)]] void read_trace_environment() {
  if (const char* directory = std::getenv("REFOLD_TRACE")) set_trace_directory(directory);
}

}  // namespace

void set_trace_directory(const std::string& directory) {
  TraceFile::instance().set_directory(directory);
}

void set_trace_rank(std::optional<std::uint32_t> rank) { TraceFile::instance().set_rank(rank); }

bool trace_enabled() { return tracing.load(std::memory_order_relaxed); }

std::string trace_file() { return TraceFile::instance().path(); }

void detail::trace_safely(const std::function<void()>& write) {
  if (!trace_enabled()) return;
  try {
    std::optional<ScopedTimer> overhead;
    if (metrics::active()) overhead.emplace(trace_overhead_field);
    write();
  } catch (...) {
    warn("a record was left out of the trace: " + exception_text(std::current_exception()).reason);
  }
}

void detail::trace_record(std::string_view kind, std::string_view metadata,
                          std::optional<std::string_view> payload) {
  const std::string ending = payload ? framed_payload(*payload) : "}\n";
  TraceFile& file = TraceFile::instance();
  file.write([&] { file.put(kind, metadata, ending); });
}

void detail::trace_record_with_files(
    std::string_view kind, std::span<const std::string> files,
    const std::function<std::string(std::span<const std::size_t>)>& metadata) {
  TraceFile& file = TraceFile::instance();
  file.write([&] {
    std::vector<std::size_t> numbers;
    for (const std::string& name : files) numbers.push_back(file.number_of(name));
    file.put(kind, metadata(numbers));
  });
}

}  // namespace refold
