#include "watcher.h"

#include <algorithm>

namespace refold::python::state {
namespace {

thread_local Watcher* innermost = nullptr;

nb::object code_of(nb::handle frame) {
  return nb::steal(
      reinterpret_cast<PyObject*>(PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame.ptr()))));
}

}  // namespace

Watcher::Watcher(nb::object host, Footprint& footprint, nb::object disable)
    : host_(std::move(host)), disable_(std::move(disable)), footprint_(footprint) {
  const nb::object types = nb::module_::import_("types");
  function_type_ = types.attr("FunctionType");
  method_type_ = types.attr("MethodType");
}

Watcher* Watcher::current() {
  return innermost != nullptr && innermost->pauses_ == 0 ? innermost : nullptr;
}

void Watcher::start() {
  thread_ = std::this_thread::get_id();
  outer_ = std::exchange(innermost, this);
}

void Watcher::stop() {
  if (innermost != this) return;
  innermost = outer_;
  thread_ = {};
  finish_store();
}

void Watcher::close() {
  if (innermost == this) innermost = outer_;
  thread_ = {};
  host_.reset();
  code_numbers_.clear();
  codes_.clear();
  verdicts_.clear();
  open_calls_.clear();
}

Watcher::Code& Watcher::code_for(nb::handle code) {
  if (const auto found = code_numbers_.find(code.ptr()); found != code_numbers_.end()) {
    return *found->second;
  }
  const Pause paused;
  const nb::object met = host_.attr("meet")(code);
  Code& made = codes_.emplace_back(
      Code{nb::borrow(code), met[1], {}, static_cast<Level>(nb::cast<int>(met[0]))});
  code_numbers_.emplace(code.ptr(), &made);
  return made;
}

nb::handle Watcher::running_frame() { return reinterpret_cast<PyObject*>(PyEval_GetFrame()); }

Watcher::Level Watcher::level_of_caller() {
  const nb::handle frame = running_frame();
  return frame.is_valid() ? code_for(code_of(frame)).level : Level::ours;
}

void Watcher::finish_store() {
  if (!has_stored_) return;
  const Pause paused;
  has_stored_ = false;
  if (std::exchange(has_stored_anywhere_, false)) footprint_.settle_all(true);
  for (const NodeId node : std::exchange(stored_, {})) footprint_.settle(node, true);
}

// A native call may be in the middle of its own write, and have called back.
void Watcher::before_write(NodeId node) {
  if (std::ranges::count(open_calls_, node, &OpenCall::node) != 0) {
    footprint_.settle(node, true);
  } else {
    footprint_.settle_unseen(node);
  }
}

void Watcher::on_start(nb::handle code, nb::handle given) {
  if (!is_active()) return;
  const NotesRaise noting(*this);
  ++starts_;
  Code& known = code_for(code);
  if (known.level != Level::watched && known.on_start.is_none()) return;
  const nb::handle frame = given.is_valid() ? given : running_frame();
  if (known.level == Level::watched) {
    finish_store();
    if (nb::object globals = frame.attr(globals_attribute_); !globals.is(known.globals)) {
      const bool is_first = !known.globals.is_valid();
      known.globals = std::move(globals);
      const Pause paused;
      host_.attr("enter")(frame, is_first);
    }
  }
  if (!known.on_start.is_none()) known.on_start(frame);
}

nb::object Watcher::on_instruction(nb::handle frame, int offset) {
  if (!is_active()) return nb::none();
  const NotesRaise noting(*this);
  const bool follows_store = has_stored_;
  finish_store();
  Code& known = code_for(code_of(frame));
  const Pause paused;
  auto store = known.stores.find(offset);
  if (store == known.stores.end()) {
    nb::object finder = host_.attr("first_run")(frame, offset);
    if (finder.is_none() && !follows_store && !disable_.is_none()) return disable_;
    store = known.stores.emplace(offset, std::move(finder)).first;
  }
  if (store->second.is_none()) return nb::none();
  // After the finder, no Python runs before the store, so no other thread does.
  const nb::object operands = nb::object(store->second)(frame);
  has_stored_ = true;
  if (operands.is_none()) {
    has_stored_anywhere_ = true;
    footprint_.note_store_anywhere();
    footprint_.settle_all_unseen();
    return nb::none();
  }
  for (const nb::handle operand : operands) {
    if (const NodeId node = footprint_.find(operand); node != no_node) {
      before_write(node);
      stored_.push_back(node);
    }
  }
  return nb::none();
}

// A bound native method is a new object each time, so it is known by its function and its class.
nb::object Watcher::action_for(nb::handle callable, nb::handle self, Level level) {
  const void* first = callable.ptr();
  const void* second = nullptr;
  if (self.is_valid()) {
    first = reinterpret_cast<const void*>(PyCFunction_GetFunction(callable.ptr()));
    second = PyType_Check(self.ptr()) ? self.ptr() : self.type().ptr();
  } else if (!PyCFunction_Check(callable.ptr()) && !PyType_Check(callable.ptr()) &&
             !Py_IS_TYPE(callable.ptr(), &PyMethodDescr_Type) &&
             !Py_IS_TYPE(callable.ptr(), &PyWrapperDescr_Type)) {
    first = nullptr;
    second = callable.type().ptr();
  }
  const auto key = std::tuple(first, second, level);
  auto found = verdicts_.find(key);
  if (found == verdicts_.end()) {
    const Pause paused;
    nb::object action = host_.attr("classify")(callable, static_cast<int>(level));
    nb::object kept = nb::borrow(
        second != nullptr ? static_cast<PyObject*>(const_cast<void*>(second)) : callable.ptr());
    found = verdicts_.emplace(key, Verdict{std::move(kept), std::move(action)}).first;
  }
  return found->second.action;
}

void Watcher::on_call(nb::handle frame, nb::handle callable, nb::handle first) {
  if (callable.type().is(function_type_) || !is_active()) return;
  const NotesRaise noting(*this);
  finish_store();
  nb::object function = nb::borrow(callable);
  nb::object operand = nb::borrow(first);
  if (callable.type().is(method_type_)) {
    function = callable.attr("__func__");
    if (function.type().is(function_type_)) return;
    operand = callable.attr("__self__");
  }
  nb::handle self =
      PyCFunction_Check(function.ptr()) ? PyCFunction_GetSelf(function.ptr()) : nullptr;
  // pybind11 keeps a record of its own there, and has one C function for all.
  if (self.is_valid() &&
      (PyModule_Check(self.ptr()) || PyCapsule_CheckExact(self.ptr()) ||
       std::string_view(nb::type_name(self.type()).c_str()).starts_with("pybind11"))) {
    self = {};
  }
  const nb::object action = action_for(function, self, code_for(code_of(frame)).level);
  if (action.is_none()) return;
  const Pause paused;
  nb::object written = self.is_valid() ? nb::borrow(self) : operand;
  nb::object afterwards;
  if (!PyBool_Check(action.ptr())) {
    // It returns nothing, or what the call may write and what to run when it has returned.
    const nb::object answer = action(frame, function, operand);
    if (answer.is_none()) return;
    written = answer[0];
    if (!answer[1].is_none()) afterwards = answer[1];
  }
  const NodeId node = footprint_.find(written);
  if (node != no_node) {
    footprint_.set_source(nb::cast<uint32_t>(host_.attr("source_at")(frame)));
    before_write(node);
  }
  if (node != no_node || afterwards.is_valid()) {
    open_calls_.push_back({frame.ptr(), node, std::move(afterwards)});
  }
}

void Watcher::on_native_return(nb::handle frame) {
  if (!is_active() || open_calls_.empty() || open_calls_.back().frame != frame.ptr()) return;
  const NotesRaise noting(*this);
  const OpenCall call = std::move(open_calls_.back());
  open_calls_.pop_back();
  const Pause paused;
  if (call.node != no_node) footprint_.settle(call.node, true);
  if (call.afterwards.is_valid()) call.afterwards();
}

}  // namespace refold::python::state
