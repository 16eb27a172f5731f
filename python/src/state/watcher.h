// The callbacks that CPython makes while a trace runs. They come from every thread and for every
// call, so all that repeats is here, and `host` is asked once: see `_state/watch.py`.
#pragma once

#include <tsl/robin_map.h>

#include <exception>
#include <map>
#include <thread>

#include "footprint.h"

namespace refold::python::state {

class Watcher {
 public:
  /// How closely a piece of code is watched.
  enum class Level : uint8_t { ours, trusted, setters, watched };

  Watcher(nb::object host, Footprint& footprint, nb::object disable);
  ~Watcher() { close(); }
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;

  /// The watcher of this thread, unless it is paused.
  static Watcher* current();
  void start();
  void stop();
  void close();
  void pause() { ++pauses_; }
  void resume() { --pauses_; }
  bool is_paused() const { return pauses_ > 0; }
  /// Counts the calls of Python functions, which shows whether events come at all.
  size_t starts() const { return starts_; }

  /// Whether an event has raised. The model may have caught that, and gone on unwatched.
  bool has_raised() const { return has_raised_; }

  /// `frame` is null for the running one.
  void on_start(nb::handle code, nb::handle frame);
  nb::object on_instruction(nb::handle frame, int offset);
  void on_call(nb::handle frame, nb::handle callable, nb::handle first);
  void on_native_return(nb::handle frame);

  static nb::handle running_frame();
  Level level_of_caller();

 private:
  struct Code {
    nb::object object, on_start, globals;
    Level level = Level::ours;
    /// By offset, for an instruction that has run and stays watched: what finds its operands.
    tsl::robin_map<int, nb::object> stores{};
  };
  struct Verdict {
    nb::object callable;
    /// None for a pure callable, True for one that may write its first operand, or a function.
    nb::object action;
  };
  struct OpenCall {
    PyObject* frame;
    NodeId node;
    nb::object afterwards;
  };

  class NotesRaise {
   public:
    explicit NotesRaise(Watcher& watcher) : watcher_(watcher) {}
    ~NotesRaise() { watcher_.has_raised_ |= std::uncaught_exceptions() > before_; }
    NotesRaise(const NotesRaise&) = delete;
    NotesRaise& operator=(const NotesRaise&) = delete;

   private:
    Watcher& watcher_;
    int before_ = std::uncaught_exceptions();
  };

  bool is_active() const { return pauses_ == 0 && std::this_thread::get_id() == thread_; }
  Code& code_for(nb::handle code);
  nb::object action_for(nb::handle callable, nb::handle self, Level level);
  void finish_store();
  void before_write(NodeId node);

  nb::object host_, disable_;
  Footprint& footprint_;
  Watcher* outer_ = nullptr;
  std::thread::id thread_;
  int pauses_ = 0;
  bool has_raised_ = false;
  size_t starts_ = 0;
  std::deque<Code> codes_;
  tsl::robin_map<PyObject*, Code*> code_numbers_;
  std::map<std::tuple<const void*, const void*, Level>, Verdict> verdicts_;
  std::vector<NodeId> stored_;
  bool has_stored_ = false, has_stored_anywhere_ = false;
  std::vector<OpenCall> open_calls_;
  nb::object globals_attribute_ = nb::steal(PyUnicode_InternFromString("f_globals"));
  nb::object function_type_, method_type_;
};

/// Nothing that this thread does meanwhile is the traced call's.
class Pause {
 public:
  Pause() : watcher_(Watcher::current()) {
    if (watcher_ != nullptr) watcher_->pause();
  }
  ~Pause() {
    if (watcher_ != nullptr) watcher_->resume();
  }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;

 private:
  Watcher* watcher_;
};

}  // namespace refold::python::state
