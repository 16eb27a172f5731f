// Small models in the text form, with one line of each layer left open.
#pragma once

#include <fmt/format.h>

#include "graph/text_program.h"

namespace refold {

/// A block of ten nodes with `middle` in it, which takes `d$` and gives `m$`.
inline std::string layer_with(const std::string& middle = "m$ = aten.abs(d$)") {
  return "a$ = aten.sin(x$); b$ = aten.cos(a$); c$ = aten.exp(b$); d$ = aten.neg(c$); " + middle +
         "; e$ = aten.tanh(m$); f$ = aten.log(e$); g$ = aten.sqrt(f$); h$ = aten.relu(g$); x^ = "
         "aten.add(h$, x$)";
}

inline std::string model_of(const std::string& layers, int count) {
  return "symbol s(hint=4, min=2); input x0: float32[s, 4]; input state: float32[s, 4]\n" + layers +
         "return x" + std::to_string(count);
}

inline std::string stacked(const std::string& middle) {
  return model_of(repeated(layer_with(middle), 6), 6);
}

inline std::string bodies_of(const Analysis& analysis) {
  std::string text;
  for (const Body& body : analysis.bodies)
    text += fmt::format("{}{}x{}", text.empty() ? "" : " ", body.nodes, body.calls.size());
  return text;
}

}  // namespace refold
