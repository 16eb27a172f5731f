// Operators without a shape rule: those that call subgraphs, and the markers of the scopes that
// function transforms open.
#include "ops/family.h"

namespace refold::ops {

void add_higher_order(Registry& registry) {
  registry.add("higher_order::invoke_subgraph(Graph body, ...) -> ...",
               HigherOrder::invoke_subgraph);
  registry.add(
      "higher_order::cond(Any pred, Graph true_body, Graph false_body, Any[] operands) -> ...",
      HigherOrder::cond);
  registry.add(
      "higher_order::while_loop(Graph cond_body, Graph body, Any[] carried, Any[] additional) -> "
      "...",
      HigherOrder::while_loop);
  registry.add("higher_order::wrap_with_set_grad_enabled(bool enabled, Graph body, ...) -> ...",
               HigherOrder::set_grad_enabled);
  registry.add(
      "higher_order::wrap_with_autocast(str device_type, ScalarType? dtype, bool enabled, "
      "bool? cache_enabled, Graph body, ...) -> ...",
      HigherOrder::autocast);
  registry.add("higher_order::with_effects(Tensor token, str op_name, ...) -> ...",
               HigherOrder::with_effects);

  // Inside a scope a tensor's shape hides its batch dimension, so the recorded results are used.
  registry.add(
      "torch._functorch.predispatch::_vmap_increment_nesting(SymInt batch_size, str randomness) "
      "-> int",
      Rule(), Traits::opens_scope);
  registry.add("torch._functorch.predispatch::_vmap_decrement_nesting() -> int", Rule(),
               Traits::closes_scope);
  registry.add(
      "torch._functorch.predispatch::_add_batch_dim(Tensor(a) self, int batch_dim, int level) -> "
      "Tensor(a)",
      Rule());
  registry.add(
      "torch._functorch.predispatch::_remove_batch_dim(Tensor(a) self, int level, "
      "SymInt batch_size, int out_dim) -> Tensor(a)",
      Rule());
  registry.add("torch._functorch.predispatch::lazy_load_decompositions() -> ()",
               [](RuleContext&) {});

  // Inside these a tensor carries a tangent or a tape that its metadata does not show. What wraps
  // and unwraps such tensors stays unknown, so that no region holds one of these scopes either.
  registry.add({"torch._functorch.predispatch::_jvp_increment_nesting",
                "torch._functorch.predispatch::_enter_dual_level",
                "torch._C._functorch::_jvp_increment_nesting",
                "torch._C._functorch::_grad_increment_nesting", "torch._C::_enter_dual_level"},
               "() -> int", Rule(), Traits::opens_scope);
  registry.add({"torch._functorch.predispatch::_jvp_decrement_nesting",
                "torch._C._functorch::_jvp_decrement_nesting",
                "torch._C._functorch::_grad_decrement_nesting",
                "torch._C._functorch::_func_decrement_nesting"},
               "() -> int", Rule(), Traits::closes_scope);
  registry.add("torch._C._functorch::_func_increment_nesting(bool reapply_views) -> int", Rule(),
               Traits::opens_scope);
  registry.add({"torch._functorch.predispatch::_exit_dual_level", "torch._C::_exit_dual_level"},
               "(int level) -> ()", Rule(), Traits::closes_scope);
}

}  // namespace refold::ops
