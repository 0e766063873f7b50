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
  constexpr int kUnits = Cell::kUnits;
  using Carried = Vector<float, kUnits>;
  __shared__ typename Cell::Inputs inputs[kThreads];
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  uint64_t which = index;
  const int unit = peel(which, ceil_div(recurrence.width, kUnits)) * kUnits,
            sample = peel(which, recurrence.batch);
  wait_for_previous_kernel();
  if (which >= recurrence.direction_count) return;
  float* sums = buffers.sums + which * recurrence.batch * buffers.sums_stride;
  T* state = static_cast<T*>(buffers.state) + which * recurrence.batch * buffers.state_stride;
  float* carried = buffers.carried + index * Cell::kStates * kUnits;
  if (turn == 0 && unit == 0) {  // products read whole vectors
    for (int k = Cell::kSent * recurrence.width; k % kVectorWidth<T> != 0; ++k)
      state[int64_t{sample} * buffers.state_stride + k] = 0.0f;
  }

  Cell cell{{{recurrence, recurrence.directions[which], sample, unit}}};
  const TimeStep now = cell.place.time_step(turn - Cell::kLag),
                 before = cell.place.time_step(turn - Cell::kLag - 1);
  if (now.is_active) cell.fetch(inputs[threadIdx.x], now.step);
  sm80::commit_copies();
  cell.start();
  float totals[Cell::kSums][kUnits] = {};
  if ((Cell::kLag ? now : before).is_active)  // no product writes a sample that sits out
    Track<float, Cell::kSums, kUnits, false>({sums, 0, buffers.sums_stride, 1}, cell.place).load(totals);
  for (int i = 0; i < Cell::kStates && turn > 0; ++i)
    Carried::load(carried + i * kUnits).to_floats(cell.carried[i][0]);
  sm80::wait_for_copies<0>();
  const auto results = cell.template advance<kIsFloat<T>>(totals, inputs[threadIdx.x], now, before);
  Track<T, Cell::kSent, kUnits, false>({state, 0, buffers.state_stride, 1}, cell.place)
      .store(results.sent, 0);
  for (int i = 0; i < Cell::kStates; ++i)
    Carried::from_floats(cell.carried[i][0]).store(carried + i * kUnits);
  cell.write(results, inputs[threadIdx.x], now, before);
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
  dispatch_type(recurrence.dtype, [&]<class T>() {
    dispatch_kind(recurrence.kind, [&]<RnnKind kKind>() {
      dispatch_bool(recurrence.is_backward, [&]<bool kBackward>() {
        launch<rnn_turn_kernel<T, CellOf<kKind, kBackward, T, false>>>(
            execution, {ceil_div(recurrence.cells(), kThreads), kThreads}, recurrence, turn, buffers);
      });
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
