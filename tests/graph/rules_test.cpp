// The operators' rules, through propagation. The expected values are what real tensors give.
#include "graph/text_program.h"
#include "refold/core/registry.h"

namespace refold {
namespace {

/// The returned values, with strides, or the first failure; then the guards.
std::string outcome(std::string_view text) {
  TextProgram parsed("symbol s0(hint=8, min=2); symbol s1(hint=6, min=2); " + std::string(text));
  parsed.mode.cache().set_crosscheck(true);
  const GraphFacts facts = propagate(parsed.program);
  if (!facts.failures.empty())
    return std::string(to_string(facts.failures[0].kind)) + ": " + facts.failures[0].message;
  ShapeEnv& shapes = parsed.mode.shapes();
  const Graph& root = parsed.program.root();
  std::string shown;
  for (const Operand output : root.outputs()) {
    const Argument value = shapes.canonical(facts.value(output.value()));
    shown += (shown.empty() ? "" : "; ") + to_string(value, shapes);
    if (!value.is_tensor()) continue;
    const TensorMeta& meta = parsed.context.meta(value.tensor().meta);
    shown += to_string(
        Argument::list(std::vector<Argument>(meta.strides.begin(), meta.strides.end())), shapes);
    if (meta.offset != 0) shown += "+" + shapes.to_string(meta.offset);
    if (meta.device.kind != DeviceKind::cpu) shown += " " + to_string(meta.device);
    if (meta.requires_grad) shown += " grad";
    if (meta.conjugate) shown += " conj";
    if (meta.negative) shown += " neg";
    if (!root.inputs().empty() &&
        value.tensor().storage == facts.value(root.inputs()[0]).tensor().storage)
      shown += " view";
  }
  for (const Guard& guard : shapes.guards())
    shown += guard.is_runtime_assert ? "" : " if " + shapes.to_string(guard.condition);
  // Only a hit is crosschecked. A call that added a guard is stored by its second run.
  for (int pass = 0; pass < 2; ++pass) EXPECT_TRUE(propagate(parsed.program).failures.empty());
  const CacheStats stats = parsed.mode.cache().stats();
  EXPECT_TRUE(stats.hits > 0 || stats.bypasses() > 0) << text;
  return shown;
}

/// One call on `x`, and on `w` if there is one.
std::string one_call(const std::string& x, const std::string& call,
                     const std::string& w = "float32[]") {
  return outcome("input x: " + x + "; input w: " + w + "; y = aten." + call + "; return y");
}

TEST(Rules, Promotion) {
  EXPECT_EQ(one_call("int32[2]", "add(x, w)", "int64[]"), "int32[2][1]");
  EXPECT_EQ(one_call("int32[2]", "add(x, w)", "float64[]"), "float64[2][1]");
  EXPECT_EQ(one_call("float16[2]", "mul(x, w)", "bfloat16[2]"), "float32[2][1]");
  EXPECT_EQ(one_call("int64[2]", "div(x, 2)"), "float32[2][1]");
  EXPECT_EQ(one_call("bool[2]", "sum(x)"), "int64[][]");
  EXPECT_THAT(one_call("int64[2]", "add_(x, 0.5)"), HasSubstr("invalid"));
  EXPECT_THAT(one_call("bool[2]", "sub(x, x)"), HasSubstr("booleans cannot be subtracted"));
}

TEST(Rules, StridesFollowTheKernels) {
  const std::string channels_last = "float32[2, 4, 6, 6] strides [144, 1, 24, 4]";
  EXPECT_EQ(one_call("float32[2, 3] strides [1, 2]", "add(x, w)", "float32[3]"),
            "float32[2, 3][1, 2]");
  EXPECT_EQ(one_call(channels_last, "conv2d(x, w)", "float32[8, 4, 3, 3]"),
            "float32[2, 8, 4, 4][128, 1, 32, 8]");
  EXPECT_EQ(one_call(channels_last, "max_pool2d(x, [2])"), "float32[2, 4, 3, 3][36, 1, 12, 4]");
  EXPECT_EQ(one_call(channels_last, "stack([x, x], 1)"),
            "float32[2, 2, 4, 6, 6][288, 4, 1, 48, 8]");
  EXPECT_EQ(one_call(channels_last, "softmax.int(x, 1)"), "float32[2, 4, 6, 6][144, 36, 6, 1]");
  EXPECT_EQ(one_call("float32[4, 3, 2] strides [1, 4, 12]", "rms_norm(x, [2])"),
            "float32[4, 3, 2][6, 2, 1]");
  EXPECT_EQ(one_call("float32[2, 3, 4, 4, 4] strides [192, 1, 48, 12, 3]",
                     "adaptive_avg_pool3d(x, [2, 2, 2])"),
            "float32[2, 3, 2, 2, 2][24, 8, 4, 2, 1]");
  EXPECT_EQ(one_call("float32[3, 5, 2] strides [10, 1, 5]",
                     "batch_norm(x, None, None, None, None, True, 0.1, 1e-05, False)"),
            "float32[3, 5, 2][10, 2, 1]");
}

TEST(Rules, TheCpuAttentionKernelTakesOneSharedHead) {
  EXPECT_EQ(one_call("float32[3, 2, 8, 8] strides [128, 8, 16, 1]",
                     "scaled_dot_product_attention(x, w, w)", "float32[3, 1, 8, 8]"),
            "float32[3, 2, 8, 8][128, 8, 16, 1]");
}

TEST(Rules, ViewsAndCopies) {
  EXPECT_EQ(one_call("float32[4, 6]", "slice(x, 1, -5, 100, 2)"), "float32[4, 3][6, 2]+1 view");
  EXPECT_EQ(one_call("float32[0]", "slice(x, 0, -1)"), "float32[0][1] view");
  EXPECT_EQ(one_call("float32[4, 6]", "numpy_T(x)"), "float32[6, 4][1, 6] view");
  EXPECT_EQ(one_call("float32[4, 6]", "diagonal_copy(x, 1)"), "float32[4][1]");
  EXPECT_EQ(one_call("float32[4, 6] strides [1, 4]", "reshape(x, [2, 2, 6])"),
            "float32[2, 2, 6][2, 1, 4] view");
  EXPECT_EQ(one_call("float32[4, 6] strides [1, 4]", "reshape(x, [-1])"), "float32[24][1]");
  EXPECT_THAT(one_call("float32[4, 6] strides [1, 4]", "view(x, [-1])"), HasSubstr("use reshape"));
  EXPECT_EQ(one_call("float32[4]", "to.dtype(x, float32)"), "float32[4][1] view");
  EXPECT_EQ(one_call("float32[4]", "dropout(x, 0.5, False)"), "float32[4][1] view");
  EXPECT_THAT(one_call("float32[2, 3]", "cat([x, w])", "float32[2, 4]"),
              HasSubstr("[2, 3] and [2, 4] differ"));
}

TEST(Rules, ConjugationAndNegationAreLazy) {
  EXPECT_EQ(one_call("float32[4]", "fft_ifft(x)"), "complex64[4][1] conj");
  EXPECT_EQ(one_call("complex64[4]", "fft_ifft(x)"), "complex64[4][1]");
  EXPECT_EQ(outcome("input x: float32[s0]; y = aten.fft_ihfft(x); z = aten.imag(y); return z"),
            "float32[s0//2 + 1][2]+1 neg");
}

TEST(Rules, AViewWithoutARuleStaysConjugated) {
  register_operator("mylib::lazy_view(Tensor(a) x) -> Tensor(a)");
  EXPECT_EQ(outcome("input x: complex64[4]; c = aten.conj(x); y: complex64[2] = "
                    "mylib.lazy_view(c); return y"),
            "complex64[2][1] conj view");
}

TEST(Rules, SymbolicSizesStayShortAndUnguarded) {
  EXPECT_EQ(one_call("float32[s0, s1, 8]", "view(x, [-1, 4])"), "float32[2*s0*s1, 4][4, 1] view");
  EXPECT_EQ(one_call("float32[s0, 4]", "slice(x, 0, 1)"), "float32[s0 - 1, 4][4, 1]+4 view");
  EXPECT_EQ(one_call("float32[1, 1, 4*s0]", "conv1d(x, w, None, [2], [1])", "float32[1, 1, 3]"),
            "float32[1, 1, 2*s0][2*s0, 2*s0, 1]");
  EXPECT_EQ(one_call("float32[s0, 4]", "add(x, w)", "float32[8, 1]"),
            "float32[8, 4][4, 1] if s0 == 8");
}

TEST(Rules, GradientsAndDevices) {
  EXPECT_EQ(one_call("float32[2]", "mul(x, w)", "float32[2] grad"), "float32[2][1] grad");
  EXPECT_EQ(one_call("float32[2] grad", "detach(x)"), "float32[2][1] view");
  EXPECT_EQ(one_call("float32[2] on cuda:0", "mul(x, w)"), "float32[2][1] cuda:0");
  EXPECT_THAT(one_call("float32[2] on meta", "mul(x, w)", "float32[2]"),
              HasSubstr("are on meta and cpu"));
}

TEST(Rules, HigherOrderOperators) {
  const std::string start =
      "graph f(a) { b = aten.mm(a, a); return b }; graph g(a) { b = aten.sin(a); return b }; input "
      "x: float32[2, 2] grad; input p: bool[]; ";
  EXPECT_EQ(outcome(start + "y = wrap_with_set_grad_enabled(False, @f, x); return y"),
            "float32[2, 2][2, 1]");
  EXPECT_EQ(outcome(start + "y = wrap_with_autocast('cpu', bfloat16, True, None, @f, x); return y"),
            "bfloat16[2, 2][2, 1] grad");
  EXPECT_EQ(outcome(start + "y = cond(p, @f, @g, [x]); return y"), "float32[2, 2][2, 1] grad");
  EXPECT_EQ(outcome("graph more(i) { m = aten.lt.Scalar(i, 5); return m }; graph next(i) { j = "
                    "aten.add(i, 1); return j }; "
                    "z = aten.zeros([], dtype=int64); n = while_loop(@more, @next, [z], []); k = "
                    "aten.item(n); return k"),
            "u0");
}

TEST(Rules, SizesFromDataAreFreshAlsoInsideARegion) {
  EXPECT_EQ(outcome("graph f(m) { r = aten.masked_select(m, m); return r }; input m: bool[9]; a = "
                    "invoke_subgraph(@f, m); b = invoke_subgraph(@f, m); return a, b"),
            "bool[u0][1]; bool[u1][1]");
  EXPECT_EQ(outcome("input m: bool[9]; a = aten.index(m, [m]); n = aten.sym_size.int(a, 0); c = "
                    "_operator.ge(n, 3); "
                    "aten._assert_scalar(c, 'enough'); b = aten.slice(a, 0, 0, 2); d = "
                    "_operator.le(n, 9); return b, d"),
            "bool[2][1]; True");
}

TEST(Rules, ConstantsAreEvaluatedExactly) {
  const auto item = [](const std::string& steps) {
    return outcome("input x: float32[s0]; " + steps + "; k = aten.item(t); return k");
  };
  EXPECT_EQ(item("a = aten.arange(5); b = aten.mul(a, a); t = aten.sum(b)"), "30");
  EXPECT_EQ(item("a = aten.full([], 9007199254740993); t = aten.add(a, 2)"), "9007199254740995");
  EXPECT_EQ(item("a = aten.full([], 200, dtype=uint8); t = aten.add(a, a)"), "144");
  EXPECT_EQ(item("a = aten.full([], -7); t = aten.floor_divide(a, 2)"), "-4");
  EXPECT_EQ(item("a = aten.full([], 0.1); t = aten.mul(a, 3)"), "0.30000001192092896");
  EXPECT_EQ(item("a = aten.arange(6); v = aten.view(a, [2, 3]); w = aten.t(v); m = aten.amax(w, "
                 "[1]); t = aten.select.int(m, 0, 1)"),
            "4");
  EXPECT_EQ(item("a = aten.arange(4); b = aten.ge.Scalar(a, 3); t = aten.any(b)"), "True");
  EXPECT_EQ(item("n = aten.sym_size.int(x, 0); a = aten.scalar_tensor(n, dtype=int64); t = "
                 "aten.mul(a, 2)"),
            "2*s0");
  EXPECT_EQ(item("a = aten.arange(65); t = aten.sum(a)"), "u0");
}

TEST(Propagation, NeverGuessesAndGoesOnAfterAFailure) {
  const TextProgram parsed(
      "input x: float32[2]; a = mylib.f(x); b = aten.relu(a); c: int8[3] = mylib.g(x); d: int8[9] "
      "= aten.relu(x)");
  const GraphFacts facts = propagate(parsed.program);
  ASSERT_EQ(facts.failures.size(), 2);
  EXPECT_THAT(facts.failures[0].message, HasSubstr("how to register"));
  EXPECT_EQ(facts.failures[1].kind, FailureKind::upstream);
  EXPECT_EQ(to_string(facts.values[3], parsed.mode.shapes()), "int8[3]");
  EXPECT_EQ(to_string(facts.values[4], parsed.mode.shapes()), "float32[2]");
  EXPECT_EQ(parsed.mode.cache().stats().bypasses(BypassReason::no_rule), 1);
}

TEST(Propagation, ACallOfABodyIsOneHitOrNamesTheInnerFault) {
  const TextProgram parsed(
      "graph f(a) { b = aten.sin(a); c = aten.cos(b); return c }; graph g(a) { b = aten.nonzero(a) "
      "at 'm.py:2'; return b }; "
      "input x: float32[2]; y = invoke_subgraph(@f, x); z = invoke_subgraph(@f, y); n = "
      "invoke_subgraph(@g, z)");
  CapturedLogs logs("hierarchical_compile");
  propagate(parsed.program);
  EXPECT_EQ(parsed.mode.cache().stats().hits, 1);
  EXPECT_THAT(logs.lines,
              Contains(AllOf(HasSubstr("invoke_subgraph"),
                             HasSubstr("in body g, because of aten.nonzero at m.py:2"))));
}

// These follow PyTorch's source. No GPU has confirmed them.
TEST(Rules, CudaKernelsAreChosenAsInPyTorch) {
  const auto attention = [](const std::string& query, const std::string& shared,
                            const std::string& more = "") {
    return outcome("input q: " + query + " on cuda:0; input k: " + shared +
                   " on cuda:0; input m: bool[4, 4] on cuda:0; "
                   "y = aten.scaled_dot_product_attention(q, k, k" +
                   more + "); return y");
  };
  const std::string query = "float16[2, 6, 4, 8]";
  const std::string flash = query + "[192, 32, 8, 1] cuda:0";
  const std::string efficient = query + "[192, 8, 48, 1] cuda:0";
  EXPECT_EQ(attention(query, query, ", is_causal=True"), flash);
  EXPECT_EQ(attention(query, "float16[2, 6, 5, 8]"), flash);
  EXPECT_EQ(attention(query, "float16[2, 6, 5, 8]", ", is_causal=True"), efficient);
  EXPECT_EQ(attention(query, "float16[2, 3, 4, 8]", ", m, enable_gqa=True"), efficient);
  EXPECT_EQ(attention("float16[2, 6, 4, 5]", "float16[2, 6, 4, 5]"),
            "float16[2, 6, 4, 5][192, 32, 8, 1] cuda:0");

  const std::string transposed = "float32[2, 3, 4] strides [12, 1, 3] on cuda:0";
  const std::string statistics = "None, None, True, 0.1, 1e-05, True)";
  EXPECT_EQ(one_call(transposed, "batch_norm(x, w, w, " + statistics, "float32[3] on cuda:0"),
            "float32[2, 3, 4][12, 4, 1] cuda:0");
  EXPECT_EQ(one_call(transposed, "batch_norm(x, None, None, " + statistics),
            "float32[2, 3, 4][12, 1, 3] cuda:0");

  const std::string half = "float16[2, 3] on cuda:0";
  EXPECT_EQ(one_call(half, "sum_to_size(x, [3]) with (autocast_cuda=float16)"),
            "float32[3][1] cuda:0");
  EXPECT_EQ(one_call(half, "sum_to_size(x, [2, 3]) with (autocast_cuda=float16)"),
            "float16[2, 3][3, 1] cuda:0 view");
}

TEST(Rules, AGpuWithoutAnIndexIsTheDefaultOne) {
  const std::string call = "zeros_like(x, device=cuda)";
  EXPECT_EQ(one_call("float32[2]", call), "float32[2][1] cuda:0");
  EXPECT_EQ(one_call("float32[2]", call + " with (default_device=cuda:1)"), "float32[2][1] cuda:1");
  EXPECT_EQ(one_call("float32[2]", "zeros_like(x, device=cuda:0) with (default_device=cuda:1)"),
            "float32[2][1] cuda:0");
}

TEST(Rules, IntegralsAreFloat32UnderAutocastOnCuda) {
  const std::string half = "bfloat16[2, 3] on cuda:0";
  const std::string autocast = " with (autocast_cuda=bfloat16)";
  for (const std::string call :
       {"trapezoid.dx(x)", "trapezoid.x(x, w)", "trapz.dx(x)", "trapz.x(x, w)"}) {
    EXPECT_EQ(one_call(half, call + autocast, half), "float32[2][1] cuda:0");
    EXPECT_EQ(one_call(half, call, half), "bfloat16[2][1] cuda:0");
  }
  for (const std::string call : {"cumulative_trapezoid.dx(x)", "cumulative_trapezoid.x(x, w)"})
    EXPECT_EQ(one_call(half, call + autocast, half), "float32[2, 2][2, 1] cuda:0");
  EXPECT_EQ(one_call("float64[2, 3] on cuda:0", "trapezoid.dx(x)" + autocast),
            "float64[2][1] cuda:0");
  EXPECT_EQ(one_call("bfloat16[2, 3]", "trapezoid.dx(x) with (autocast_cpu=bfloat16)"),
            "bfloat16[2][1]");
}

TEST(Rules, AViewAtPositionsInATensorStaysConjugated) {
  const std::string start = "input x: complex64[4]; input at: int64[]; c = aten._conj(x); ";
  EXPECT_EQ(outcome(start + "y: complex64[2] = aten.narrow.Tensor(c, 0, at, 2); return y"),
            "complex64[2][1] conj view");
  EXPECT_EQ(outcome(start + "y: complex64[4] = aten.tensor_split.tensor_indices_or_sections(c, at);"
                            "return y"),
            "complex64[4][1] conj view");
}

}  // namespace
}  // namespace refold
