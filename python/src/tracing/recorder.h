// The work for each call while a module runs: from PyTorch's arguments to a node, and back.
//
// Whatever is rare, or needs PyTorch's own names, is asked of `host`: see _trace/session.py.
#pragma once

#include <memory>
#include <unordered_map>

#include "python_stacks.h"
#include "size_recipes.h"

namespace refold::python {

class TracedProgram;

class Recorder {
 public:
  /// With `follows_identity`, a tensor that an operator returns as it is stands for that operator's
  /// result from then on, as in `torch.export`. That chains layers together, so folding goes
  /// without.
  Recorder(nb::object host, const nb::tuple& settings, bool follows_identity);

  std::shared_ptr<TraceStore> store() const { return store_; }
  /// Calls `body`, whose callers are no part of any stack trace.
  nb::object run(const nb::callable& body);
  /// Makes the module's own tensors stand for their inputs again, as at the start of another call.
  /// Returns the number of nodes so far.
  size_t restart();
  /// Outputs are tensors and symbolic scalars.
  TracedProgram finish(const nb::list& outputs);
  /// Lets go of every Python object that could lead back here.
  void close();

  // What the calls from now on run under. See recorder.cpp.
  void set_module(nb::object module, std::string path);
  void set_scope(int64_t number, const nb::tuple& settings, bool any_autocast);
  /// For one node, unless `set_scope` comes first.
  void set_scope_of_next_node(int64_t number);
  /// Inside `vmap`, no rule applies.
  void set_batching(bool is_batching) { is_batching_ = is_batching; }
  /// The user's innermost line.
  std::string source() { return stacks_.current(host_).source; }

  /// `__torch_function__` and `__torch_dispatch__`.
  nb::object call_function(nb::handle function, const nb::tuple& args, nb::handle kwargs);
  nb::object dispatch(nb::handle target, const nb::tuple& args, nb::handle kwargs);
  /// As `dispatch`, but past the operator's handler.
  nb::object record(nb::handle target, const nb::tuple& args, nb::handle kwargs);
  /// As `record`, for a call whose kernel is not the one that the rule assumes.
  nb::object record_with_other_kernel(nb::handle target, const nb::tuple& args, nb::handle kwargs);
  bool has_known_layout(nb::handle tensor) {
    return tracer_.has_known_layout(binding(tensor).value);
  }
  /// Records a call with these results: for a tensor its metadata and the position of the parameter
  /// that it aliases, or -1, and for a scalar its text.
  nb::object assume(nb::handle target, const nb::tuple& args, nb::handle kwargs,
                    const nb::list& results);

  /// Makes `tensor` an input, or a new traced tensor if it is None. Equal storage keys alias.
  nb::object add_tensor_input(const std::string& name, nb::handle tensor, const nb::tuple& meta,
                              int64_t storage_key);
  /// `(metadata, storage, number of writes to the storage so far)`.
  nb::tuple facts(nb::handle tensor);
  /// The writes so far to the memory of inputs.
  size_t input_write_count() const;
  /// Every tensor that stands for a value, the user's own among them.
  nb::list tensors() const;
  /// From now on, each tensor that a function is given becomes an input. A call that is given a
  /// replaced tensor, or an instance of `number_class`, goes to `host.call_with_stand_ins`.
  void follow_arguments(nb::object number_class) { number_class_ = std::move(number_class); }
  /// Whether no node has taken it, and no other tensor has its memory.
  bool is_fresh(nb::handle tensor);
  /// Makes `tensor` stand for the value of `other`.
  void become(nb::handle tensor, nb::handle other) {
    rebind(binding(tensor), binding(other).value);
  }
  /// The host has a stand-in for this real tensor.
  void replace(nb::handle tensor);
  /// As `call_function`, but with the arguments as they are.
  nb::object call_as_given(nb::handle function, const nb::tuple& args, nb::handle kwargs);
  /// Has `host.after_watched_call` told of each call that takes the tensor.
  void watch(nb::handle tensor) { binding(tensor).is_watched = true; }

  // Symbolic scalars, which Python knows by number. See recorder_scalars.cpp.
  void add_symbol(const std::string& name, std::optional<int64_t> hint, int64_t min, int64_t max,
                  bool is_float);
  nb::object add_scalar_input(const std::string& name, nb::handle described);
  /// The node for a Python number or for the text of an expression.
  nb::object scalar_node(nb::handle described);
  nb::object compute(nb::handle target, const nb::args& numbers);
  nb::object scalar_to_python(size_t number) {
    return store_->to_python(scalars_.at(number).value);
  }
  /// The value if it is proved, or else None.
  nb::object known(size_t number);
  std::optional<int64_t> hint(size_t number);
  /// The value, with a guard if need be. `otherwise` is the answer if it depends on data, or None.
  nb::object guard(size_t number, nb::handle otherwise);
  bool expect(size_t number);
  /// Records `target` on operands that are symbols' names, Python numbers and earlier results of
  /// this function, however simple the answer is by now.
  Value record_literally(nb::handle target, const nb::list& operands);

  // Bodies are functions that return a list. See recorder_bodies.cpp.
  nb::list region(const std::string& function, const nb::callable& body);
  nb::list cond(nb::handle predicate, const nb::callable& if_true, const nb::callable& if_false);
  nb::list while_loop(const nb::list& carried, const nb::callable& condition,
                      const nb::callable& body);

 private:
  struct Binding {
    nb::object tensor;
    Value value;
    bool is_watched = false;
    // For a real tensor, the input that it is.
    std::optional<Value> input;
    bool is_replaced = false, is_used = false;
  };
  struct Scalar {
    Argument value;
    // Python's `SymNode`, and the `SymInt` or its kin around it, once that is needed.
    nb::object node, object;
  };
  struct Function {
    nb::object handler, names;
    uint32_t calls = 0;
  };
  struct BoundCall {
    Tracer::Arguments arguments;
    CallSite site;
    bool is_watched = false;
  };

  [[noreturn]] void cannot_follow(const std::string& what);
  void require_open() const;
  bool needs_stand_ins(nb::handle argument);
  TorchOperator& operator_for(nb::handle target);
  nb::object record(const TorchOperator& op, const nb::tuple& args, nb::handle kwargs);
  BoundCall bind(const TorchOperator& op, const Operator& schema, const nb::tuple& args,
                 nb::handle kwargs);
  TracedArgument argument(nb::handle object, bool& is_watched);
  Value value_of(nb::handle object);
  Binding& binding(nb::handle tensor);
  void rebind(Binding& binding, const Value& value);
  /// Points the mode at the current line, and returns the stack.
  const PythonStacks::Stack& locate();
  void label_next_node(CallSite site);
  nb::object hand_back(const TorchOperator& op, const Operator& schema, const nb::tuple& args,
                       nb::handle kwargs, std::span<const Value> results, bool is_watched);
  nb::object wrap(const Value& value);
  void add_recipes(const Value& tensor);
  nb::object new_tensor(const Value& value);
  nb::handle tensor_factory(MetaId meta);
  void note_writes();
  void note_bypass(const Operator& op, BypassReason reason);

  size_t intern_scalar(const Argument& value);
  nb::object scalar_object(const Argument& value);
  Value materialise(const Argument& scalar, int depth = 0);
  Value follow(SizeRecipes::Recipe& recipe, int depth);
  Value record_scalar(const TorchOperator& op, const Tracer::Arguments& arguments);
  void read_input_sizes(const Value& tensor);
  void record_new_asserts();

  Tracer::BodyFunction scoped(const nb::callable& body);
  void require_pure(std::span<const Value> outputs);
  nb::list wrap_all(std::span<const Value> values);

  std::shared_ptr<TraceStore> store_;
  Tracer& tracer_ = store_->tracer;
  ShapeEnv& shapes_ = store_->mode.shapes();
  nb::object host_;
  bool follows_identity_;
  nb::object tensor_type_, number_class_;

  std::unordered_map<PyObject*, TorchOperator*> operators_;
  nb::dict function_numbers_;
  std::deque<Function> functions_;
  const Function* function_ = nullptr;
  bool any_autocast_ = false;
  bool is_batching_ = false;
  const TorchOperator* with_other_kernel_ = nullptr;

  // Each tensor stays alive until the end, so that its address names it.
  std::unordered_map<PyObject*, Binding> bindings_;
  // What to undo when a body ends.
  std::vector<std::pair<Binding*, Value>> rebound_;
  size_t open_bodies_ = 0;
  std::unordered_map<int64_t, StorageId> input_storages_;
  std::unordered_map<StorageId, size_t> write_counts_;
  std::unordered_map<MetaId, nb::object> factories_;

  std::deque<Scalar> scalars_;
  std::map<std::tuple<ArgumentKind, uint64_t, ExprId>, size_t> scalar_numbers_;
  std::unordered_map<PyObject*, size_t> node_numbers_;
  SizeRecipes recipes_;
  SizeRecipes::Readers readers_;
  size_t guards_seen_ = 0;

  PythonStacks stacks_;
  nb::object module_ = nb::none();
  std::string module_path_;
  ConstantId annotation_{};
  std::optional<ConstantId> next_annotation_;
  Location location_;
};

}  // namespace refold::python
