// Loads and stores of up to 16 bytes that convert to and from float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "block/operand.h"

namespace fusewright {

template <class T>
inline constexpr bool kIsFloat = std::is_same_v<T, float>;

template <class T>
inline constexpr int kVectorWidth = 16 / sizeof(T);

template <class T>
inline constexpr DType kDTypeOf = kIsFloat<T>                 ? DType::kFloat32
                                  : std::is_same_v<T, __half> ? DType::kFloat16
                                                              : DType::kBFloat16;

template <Arithmetic kArithmetic>
using ElementOf =
    std::conditional_t<kArithmetic == Arithmetic::kFloat16, __half,
                       std::conditional_t<kArithmetic == Arithmetic::kBFloat16, __nv_bfloat16, float>>;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T elements[kCount];

  __device__ __forceinline__ static Vector load(const T* source) {
    return *reinterpret_cast<const Vector*>(source);
  }

  __device__ __forceinline__ void store(T* target) const { *reinterpret_cast<Vector*>(target) = *this; }

  // To device memory. Under a predicate, the compiler sometimes takes `store` apart into single words.
  __device__ __forceinline__ void store_global(T* target) const {
    if constexpr (sizeof(Vector) < 16) {
      store(target);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += kVectorWidth<T>) {
        const auto& words = reinterpret_cast<const uint4&>(elements[i]);
        asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target + i), "r"(words.x), "r"(words.y),
                     "r"(words.z), "r"(words.w));
      }
    }
  }

  __device__ __forceinline__ static Vector from_floats(const float* values) {
    Vector vector;
    if constexpr (!kIsFloat<T> && kCount % 2 == 0) {  // one instruction converts a pair
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        if constexpr (std::is_same_v<T, __half>) {
          reinterpret_cast<__half2&>(vector.elements[i]) = __floats2half2_rn(values[i], values[i + 1]);
        } else {
          reinterpret_cast<__nv_bfloat162&>(vector.elements[i]) =
              __floats2bfloat162_rn(values[i], values[i + 1]);
        }
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) vector.elements[i] = static_cast<T>(values[i]);
    }
    return vector;
  }

  __device__ __forceinline__ void to_floats(float* values) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (std::is_same_v<T, __nv_bfloat16> &&
                    kCount % 2 == 0) {  // one instruction each, from the pair
        const uint32_t pair = reinterpret_cast<const uint32_t*>(elements)[i / 2];
        values[i] = __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
      } else {
        values[i] = static_cast<float>(elements[i]);
      }
    }
  }
};

// Orders as a magnitude does, but with zero last.
__device__ __forceinline__ uint32_t order_of_magnitude(float value) { return 2 * __float_as_uint(value) - 1; }

using Chunk = Vector<uint32_t, 4>;  // 16 bytes of any type

__device__ __forceinline__ bool has_non_finite(const Chunk& chunk, DType dtype) {
  // An exponent of all ones carries into the sign.
  const uint32_t exponents = dtype == DType::kFloat32   ? 0x7f800000
                             : dtype == DType::kFloat16 ? 0x7c007c00
                                                        : 0x7f807f80;
  const uint32_t ones = exponents & ~(exponents << 1);
  uint32_t sums = 0;
#pragma unroll
  for (const uint32_t word : chunk.elements) sums |= (word & exponents) + ones;
  return sums & ~exponents;
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;

// The first `count` elements, `stride` apart, and zeros.
template <class Bits>
__device__ __forceinline__ Chunk gather(const Bits* source, int64_t stride, int count) {
  constexpr int kPerWord = 4 / sizeof(Bits);
  Chunk chunk{};
#pragma unroll
  for (int i = 0; i < 4 * kPerWord; ++i, source += stride) {
    chunk.elements[i / kPerWord] |= uint32_t{i < count ? *source : Bits{0}} << (i % kPerWord * 16);
  }
  return chunk;
}

// Has L2 fetch the whole 256 bytes around `source`, which device memory delivers faster than a part.
__device__ __forceinline__ void load_with_neighbours(uint32_t (&words)[4], const void* source) {
  asm volatile("ld.global.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(source));
}

__device__ __forceinline__ void load_with_neighbours(uint32_t (&words)[2], const void* source) {
  asm volatile("ld.global.L2::256B.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(source));
}

// Left to itself, the compiler branches around each such store.
template <class T>
__device__ __forceinline__ void store_shared_if(uint32_t condition, uint32_t address, T value) {
#define FUSEWRIGHT_STORE_IF(type, operand)                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.shared." type " [%1], %2; }" ::"r"(condition), \
               "r"(address), operand)
  if constexpr (kIsFloat<T>) {
    FUSEWRIGHT_STORE_IF("f32", "f"(value));
  } else {
    FUSEWRIGHT_STORE_IF("b16", "h"(reinterpret_cast<const uint16_t&>(value)));
  }
#undef FUSEWRIGHT_STORE_IF
}

// For parameters whose type is either T or float32. Converting one waits for its load, so that is a step of
// its own.
template <class T>
__device__ __forceinline__ uint32_t fetch_channel(const ChannelVector& vector, int64_t channel) {
  if (!vector.data) return 0;
  if (kIsFloat<T> || vector.dtype == DType::kFloat32)
    return static_cast<const uint32_t*>(vector.data)[channel * vector.stride];
  return static_cast<const uint16_t*>(vector.data)[channel * vector.stride];
}

template <class T>
__device__ __forceinline__ float convert_channel(const ChannelVector& vector, uint32_t bits, float fallback) {
  if (!vector.data) return fallback;
  if (kIsFloat<T> || vector.dtype == DType::kFloat32) return __uint_as_float(bits);
  return static_cast<float>(reinterpret_cast<const T&>(bits));
}

template <class T>
__device__ __forceinline__ float load_channel(const ChannelVector& vector, int64_t channel, float fallback) {
  return convert_channel<T>(vector, fetch_channel<T>(vector, channel), fallback);
}

template <class T>
__device__ __forceinline__ void store_channel(const ChannelVector& vector, int64_t channel, float value) {
  void* data = const_cast<void*>(vector.data);
  if (!data) return;
  if (kIsFloat<T> || vector.dtype == DType::kFloat32) {
    static_cast<float*>(data)[channel * vector.stride] = value;
  } else {
    static_cast<T*>(data)[channel * vector.stride] = static_cast<T>(value);
  }
}

// Stores the first `count` values `stride` apart, in one access where that is possible.
template <class T, int kCount>
__device__ __forceinline__ void store_strided(T* target, int64_t stride, const float (&values)[kCount],
                                              int count) {
  const auto vector = Vector<T, kCount>::from_floats(values);
  if (count == kCount && stride == 1 && is_aligned(target, alignof(Vector<T, kCount>)))
    return vector.store_global(target);
  if (kCount > 8 && count == kCount && stride < 1 << 24) {  // one instruction for each address
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      *reinterpret_cast<T*>(reinterpret_cast<char*>(target) +
                            uint64_t{static_cast<uint32_t>(stride)} * (i * sizeof(T))) = vector.elements[i];
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i, target += stride) {
    if (i < count) *target = vector.elements[i];
  }
}

}  // namespace fusewright
