// Wording that the reports for people share. The text is as it came, and still needs escaping.
#pragma once

#include <string>

#include "refold/tools/report.h"

namespace refold::tools {

/// Such as `5,013`.
std::string grouped(uint64_t number);
/// Such as `1 call` or `79 calls`.
std::string counted(uint64_t number, std::string_view one, std::string_view many = {});
/// Such as `12 ms` or `3.4 s`.
std::string duration(double seconds);
double total_seconds(const History& history);
/// False for a note on code that runs uncompiled.
bool is_graph(const Report& report);
/// Such as `5,013 nodes, 222 left to compile (22.6x fewer)`.
std::string headline(const Report& report);
/// Such as `3 graphs: 5,013 nodes, 222 left to compile (22.6x fewer), in 7.1 s`.
std::string headline(std::span<const Report* const> reports);
/// Such as `costs 62 nodes, about 3.4 s`.
std::string price(uint64_t nodes, double seconds);
/// Such as `input x, dtype: float32 here, bfloat16 there`.
std::string both_values(const Mismatch& mismatch);
/// Such as `layers.0-5: shared in part`.
std::string refusal_title(const Refusal& refusal);
/// Such as `disk cache`.
std::string_view to_string(PartOrigin origin);
/// Such as `4,921 hits, 90 misses, 2 bypasses (98.2% hits)`.
std::string cache_summary(const CallCounts& counts);
/// Such as `2 constant, 1 no rule`.
std::string bypass_summary(const CallCounts& counts);
/// The module of each call, without repeats.
std::vector<std::string> modules_of(const Body& body);
/// Such as `x.size(0) is specialised by the guard s0 == 8`.
std::string constraint_summary(const ConstraintViolation& violation);
/// What the sharing and the results rely on that refold could not check.
std::vector<std::string> assumptions(const Report& report);

}  // namespace refold::tools
