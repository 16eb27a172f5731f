// A program written against release 0.1, which builds and passes there. Never adapt it to a change.
// It runs in this folder.
#include <array>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <vector>

#include "refold/cache/compiled_function.h"
#include "refold/core/registry.h"
#include "refold/graph/builder.h"
#include "refold/graph/compare.h"
#include "refold/graph/constraints.h"
#include "refold/graph/files.h"
#include "refold/graph/fold.h"
#include "refold/graph/limits.h"
#include "refold/graph/subgraph_table.h"
#include "refold/graph/text_form.h"
#include "refold/graph/tracer.h"
#include "refold/graph/verify.h"
#include "refold/logging/channel.h"
#include "refold/logging/error.h"

namespace {

using refold::DType;

int failures = 0;

void check(bool holds, const char* claim) {
  if (holds) return;
  std::cerr << "no longer true: " << claim << '\n';
  ++failures;
}

refold::Tensor halve(refold::RuleContext& rule, const refold::Tensor& x) {
  refold::Sizes sizes = x.sizes;
  sizes.back() = floor_div(sizes.back(), 2);
  return rule.contiguous(sizes, x.dtype);
}

void trace_regions() {
  refold::register_operator("old::halve(Tensor x) -> Tensor", halve);
  refold::Context context;
  refold::FakeMode mode(context);
  const refold::SymInt batch = mode.shapes().create_symbol("batch", {.hint = 8, .min = 2});
  refold::Tracer trace(mode);
  refold::Value h = trace.input("x", {batch, 4}, DType::float32);
  const refold::Value w = trace.input("w", {8, 4}, DType::float32);
  for (const double scale : {0.5, 0.5, 0.25}) {
    const refold::LocationScope line(mode, {.source = "model.toy:3"});
    h = trace.region("layer", {h, w}, [&](refold::Tracer& t, auto in) {
      const refold::Value half = t.call("old.halve", {t.call("aten.linear", {in[0], in[1]})});
      return t.call("aten.add", {in[0], half}, {{"alpha", scale}});
    });
  }
  check(trace.bodies().size("layer") == 2, "the tracer keeps one of equal bodies");
  const refold::Program program = trace.finish({h});
  const refold::GraphFacts facts = refold::propagate(program);
  const refold::Argument& result = facts.value(program.root().outputs()[0].value());
  check(to_string(result, mode.shapes()) == "float32[batch, 4]", "shapes propagate");
  check(refold::constraint_violations(program).empty(), "no size is specialised");
}

void find_regions() {
  refold::Context context;
  refold::FakeMode mode(context);
  refold::GraphBuilder builder(mode);
  refold::ValueId signal = builder.add_input({mode.tensor({2}, DType::float32), 100, "in"});
  const std::array<const char*, 4> steps{"delay", "filter", "clip", "gain"};
  for (refold::Tag tag = 0; tag < 13; ++tag) {
    const std::array<refold::Operand, 2> operands{builder.constant(0.5), signal};
    const refold::GraphBuilder::NewValue result{mode.tensor({2}, DType::float32), tag};
    signal =
        builder.add_node({.op = tag < 12 ? steps[tag % 4] : "play",
                          .operands = operands,
                          .results = {&result, 1},
                          .effects = tag < 12 ? refold::Effects::none : refold::Effects::unknown,
                          .tag = tag})[0];
  }
  builder.add_output(signal);

  const refold::Regions regions = builder.find_regions({false, 4, 3});
  check(regions.calls.size() == 1 && regions.calls[0].size() == 3 &&
            regions.calls[0][1].nodes == std::vector<refold::Tag>{4, 5, 6, 7},
        "a builder's regions have its tags");
  check(builder.find_regions({true}).calls.empty(), "the first option is marked_only");
  check(builder.find_regions({.min_nodes = 7, .max_depth = 1}).calls.empty(), "min_nodes holds");

  int steps_told = 0;
  builder.find_regions({false, 4, 3, [&](std::string_view, double) { ++steps_told; }});
  check(steps_told > 0, "progress is told");
}

void fold_files() {
  refold::Context context;
  refold::FakeMode mode(context);
  const refold::Program stored = refold::load_program("folded.pt2", mode, {"model"});
  const refold::Program flat = refold::inline_calls(stored);
  const auto [folded, analysis] = refold::fold(flat, {.marked_only = false, .min_nodes = 4});
  refold::verify(folded);
  check(analysis.nodes == 15 && analysis.nodes_left == 8 && analysis.bodies.size() == 1 &&
            analysis.bodies[0].calls.size() == 3,
        "a stored archive folds again");
  check(!refold::first_mismatch(flat, refold::inline_calls(folded)), "inlining undoes folding");
  check(refold::output_format(folded, "a.json") == refold::FileFormat::json, "extensions decide");

  std::string folder = std::filesystem::temp_directory_path() / "refold-XXXXXX";
  check(mkdtemp(folder.data()) != nullptr, "there is a temporary folder");
  refold::save_program(folded, folder + "/saved", {refold::FileFormat::text});
  refold::FakeMode other(context);
  const refold::Program text = refold::load_program(folder + "/saved", other);
  std::filesystem::remove_all(folder);
  check(refold::analyze(text).nodes_left == 8, "a saved program opens");
  check(refold::print_program(text, {false}).starts_with("refold "), "the text form is printed");
  try {
    refold::parse_program("y = aten.relu(x)", other, "bad");
    check(false, "bad text is refused");
  } catch (const refold::FormatError& error) {
    check(std::string(error.what()).starts_with("bad:1"), "an error names its line");
  }
}

void compile_with_a_profile() {
  using Model = refold::CompiledFunction<int(int)>;
  refold::Context context;
  refold::set_logs("");
  Model model(context, refold::Function({"model", "model.toy", 1}), {},
              [](refold::CompileRequest&) { return Model::Artifact([](int n) { return n + 1; }); },
              {.recompile_limit = 4,
               .job_id = "release",
               .profile_store = refold::directory_profile_store("profiles")});
  for (const int64_t batch : {4, 8}) {
    const std::array<refold::SymInt, 2> sizes{batch, 16};
    const std::array<refold::SymInt, 2> strides{16, 1};
    const auto x = refold::CallInput::tensor("x", {.sizes = sizes, .strides = strides}, 1);
    check(model.call({.inputs = {&x, 1}}, 1) == 2, "a compiled function runs");
  }
  check(model.size() == 1, "the stored profile saves a second compile");
}

}  // namespace

int main() {
  trace_regions();
  find_regions();
  fold_files();
  compile_with_a_profile();
  return failures == 0 ? 0 : 1;
}
