// Causal grouped-query attention on any number of ranks:  mpirun -np 2 build/examples/gqa_layer

#include <cmath>
#include <iostream>
#include <print>
#include <rankwise/gqa_attention.hpp>

namespace {

std::vector<float> make_test_values(int count) {
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<float>(std::sin(i * i) / 2);
  return values;
}

}  // namespace

int main() try {
  constexpr int kHiddenSize = 4;
  constexpr int kLength = 5;
  const rankwise::Job job;
  const rankwise::GqaAttention layer(  // On GPUs, if every rank sees one.
      job, {.hidden = kHiddenSize, .heads = 6, .kv_heads = 3, .key_size = 16, .value_size = 8},
      {.qkv = make_test_values((6 * 16 + 3 * 16 + 3 * 8) * kHiddenSize),
       .output = make_test_values(kHiddenSize * 6 * 8)});

  const std::vector<float> x = make_test_values(kLength * kHiddenSize);
  const std::vector<float> y = layer({.values = x, .batch = 1, .length = kLength}, {.causal = true});
  const std::span last = std::span(y).last(kHiddenSize);
  if (job.is_root()) {
    std::println("the last token's output: [{:.3f}, {:.3f}, {:.3f}, {:.3f}]", last[0], last[1], last[2], last[3]);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
