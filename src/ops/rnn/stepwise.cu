// One turn of a recurrence (recurrence.h) whose products are launches of their own, the table of a packed
// sequence, and the padding of new ones. A thread is one cell. Threads do not synchronise.
#include "ops/rnn/cells.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 128;

template <class T, class Cell>
__global__ void __launch_bounds__(kThreads)
    rnn_turn_kernel(const __grid_constant__ Recurrence recurrence, int turn, TurnBuffers buffers) {
  using Floats = Vector<float, kCellUnits>;
  __shared__ typename Cell::Inputs inputs[kThreads];
  const uint64_t offset = (uint64_t{blockIdx.x} * kThreads + threadIdx.x) * kCellUnits;
  uint64_t which = offset;
  const int unit = peel(which, buffers.stride), sample = peel(which, recurrence.batch);
  wait_for_previous_kernel();
  if (which >= recurrence.direction_count) return;
  if (turn == 0) {  // no product writes the padding, or a sample that sits out
    Floats{}.store(buffers.sums + offset);
    Vector<T, kCellUnits>{}.store(static_cast<T*>(buffers.state) + offset);
  }
  if (unit >= recurrence.width) return;

  Cell cell{{recurrence, recurrence.directions[which], sample, unit}};
  const TimeStep now = cell.place.time_step(turn - Cell::kLag),
                 before = cell.place.time_step(turn - Cell::kLag - 1);
  if (now.is_active) cell.fetch(inputs[threadIdx.x], now.step);
  sm80::commit_copies();
  cell.start();
  Units values = {};
  if (turn > 0) {
    Floats::load(buffers.sums + offset).to_floats(values);
    Floats::load(buffers.carried + offset).to_floats(cell.carried);
  }
  sm80::wait_for_copies<0>();
  cell.advance(values, inputs[threadIdx.x], now, before);
  Vector<T, kCellUnits>::from_floats(values).store(static_cast<T*>(buffers.state) + offset);
  Floats::from_floats(cell.carried).store(buffers.carried + offset);
  cell.write(values, inputs[threadIdx.x], now, before);
  if (turn == recurrence.steps) cell.finish();
}

__global__ void __launch_bounds__(kThreads) padding_kernel(char* data, int64_t rows, int64_t row_bytes) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (row < rows) reinterpret_cast<Chunk*>(data + (row + 1) * row_bytes)[-1] = {};
}

struct RowBatch {
  static constexpr int kSize = 480;  // within the 4 KB of a kernel's arguments

  int64_t rows[kSize];
};

__global__ void __launch_bounds__(RowBatch::kSize)
    first_rows_kernel(const __grid_constant__ RowBatch batch, int64_t* target) {
  wait_for_previous_kernel();
  target[threadIdx.x] = batch.rows[threadIdx.x];
}

}  // namespace

void launch_turn(const Recurrence& recurrence, int turn, const TurnBuffers& buffers,
                 const Execution& execution) {
  const int64_t cells = int64_t{recurrence.direction_count} * recurrence.batch * buffers.stride / kCellUnits;
  dispatch_type(recurrence.dtype, [&]<class T>() {
    dispatch_bool(recurrence.is_backward, [&]<bool kBackward>() {
      launch<rnn_turn_kernel<T, CellOf<kBackward, T, false>>>(
          execution, {ceil_div(cells, kThreads), kThreads}, recurrence, turn, buffers);
    });
  });
}

void launch_padding(void* data, int64_t rows, int64_t row_bytes, const Execution& execution) {
  launch<padding_kernel>(execution, {ceil_div(rows, kThreads), kThreads}, static_cast<char*>(data), rows,
                         row_bytes);
}

void launch_first_rows(std::span<const int64_t> batch_sizes, int64_t* first_rows,
                       const Execution& execution) {
  RowBatch batch{};
  int64_t row = 0;
  for (std::size_t step = 0; step <= batch_sizes.size(); ++step) {
    const unsigned place = step % RowBatch::kSize;
    batch.rows[place] = row;
    if (step < batch_sizes.size()) row += batch_sizes[step];
    if (place + 1 == RowBatch::kSize || step == batch_sizes.size())
      launch<first_rows_kernel>(execution, {1, place + 1}, batch, first_rows + step - place);
  }
}

}  // namespace fusewright
