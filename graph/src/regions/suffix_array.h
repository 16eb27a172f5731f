// Suffix sorting in linear time, by induced sorting (Nong, Zhang and Chan, 2009).
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace refold::detail {

/// The starts of the suffixes in order. Each symbol is below `alphabet`.
std::vector<uint32_t> sort_suffixes(std::span<const uint32_t> text, uint32_t alphabet);

/// For each rank, how many symbols that suffix shares with the one before it.
std::vector<uint32_t> common_prefixes(std::span<const uint32_t> text,
                                      std::span<const uint32_t> suffixes);

}  // namespace refold::detail
