#pragma once

#include "runtime/execution.h"
#include "runtime/tensor.h"

namespace fusewright {

// A matrix for each sample and head.
struct Matrices {
  float* data = nullptr;
  int64_t sample_stride;
  int64_t head_stride;
  int64_t row_stride;
  int64_t column_stride;
  int columns;
  bool is_in_vectors;  // of four columns

  FUSEWRIGHT_HOST_DEVICE float* row(int64_t sample, int head, int index) const {
    return data + sample * sample_stride + head * head_stride + index * row_stride;
  }
};

// A family is one head of keys and values, with the heads of queries that share it.
struct AttentionProblem {
  int64_t samples;
  int families;  // of one sample
  int members;   // of one family
  int queries;
  int keys;
  float scale;
  bool is_causal;
  float lowest_score;  // that is not masked
  Matrices query;
  Matrices key;
  Matrices value;
  Matrices mask;
  Matrices output;
  // A row has two columns, whose sum is the logarithm of the softmax's denominator, or else that sum alone.
  Matrices statistics;
  int padded_queries;  // the rows of `statistics`
  bool is_backward;
  Matrices grad_output;
  Matrices grad_query;
  Matrices grad_key;
  Matrices grad_value;
};

void enqueue(const AttentionProblem& problem, Execution& execution);
Stock stock_of(const AttentionProblem& problem, const Device& device);

}  // namespace fusewright
