// The layers of a model, as its module names show them. Names only say what to compare.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "refold/graph/analysis.h"

namespace refold::detail {

/// The nodes from `begin` up to `end`, which a person would call one layer.
struct Block {
  uint32_t begin = 0;
  uint32_t end = 0;
  std::string label;

  uint32_t length() const { return end - begin; }
};

/// Blocks that are meant as copies or as variations of each other, in order.
struct BlockList {
  /// Such as `stages.*.layers.*`.
  std::string name;
  std::vector<Block> blocks;
};

/// Equal for blocks that compute tensors of the same shapes.
using BlockShape = std::function<uint64_t(const Block&)>;

/// `modules` is by node. No two blocks overlap.
std::vector<BlockList> find_layers(std::span<const std::string_view> modules,
                                   const BlockShape& shape = &Block::length);

std::vector<std::string_view> modules_of(const Graph& graph);

/// The blocks of all lists, in order.
std::vector<Layer> in_order(std::span<const BlockList> lists);

}  // namespace refold::detail
