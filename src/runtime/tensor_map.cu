#include "runtime/tensor_map.h"

#include "runtime/driver.h"

namespace fusewright {

CUtensorMap make_tensor_map(const void* data, DType dtype, std::span<const TensorMapAxis> axes,
                            TensorMapOptions options) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  constexpr int kMostAxes = 5;
  const int bytes = element_bytes(dtype);
  cuuint64_t sizes[kMostAxes], strides[kMostAxes];
  cuuint32_t box[kMostAxes], steps[kMostAxes];
  for (int i = 0; const TensorMapAxis& axis : axes) {
    sizes[i] = axis.size, strides[i] = axis.size == 1 ? 16 : axis.stride * bytes;
    box[i] = axis.box * axis.step, steps[i++] = axis.step;
  }

  const CUtensorMapDataType type = bytes == 2               ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                   : options.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                            : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  CUtensorMap map;
  const auto try_encode = [&] {
    return encode(
        &map, type, axes.size(), const_cast<void*>(data), sizes, strides + 1, box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE,
        options.swizzles ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
        options.fetches_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_NONE,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = try_encode();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {  // a new thread has none until the runtime needs one
    int device = 0;
    check_cuda(cudaGetDevice(&device));
    check_cuda(cudaSetDevice(device));
    result = try_encode();
  }
  if (result != CUDA_SUCCESS)
    fail(StatusCode::kCudaError, "the driver refused a tensor map with error ", result);
  return map;
}

}  // namespace fusewright
