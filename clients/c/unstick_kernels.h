// The kernels as a C library, which the Python package loads with ctypes.
// Every field is 64 bits wide, so a table of structs is a NumPy array.
// A GPU is named by its ordinal, and host memory by -1. A call that returns an
// int returns a gRPC status code, and has finished its work.
// NOLINTBEGIN(modernize-*, readability-identifier-naming): this is C.
#ifndef UNSTICK_CLIENTS_C_UNSTICK_KERNELS_H_
#define UNSTICK_CLIENTS_C_UNSTICK_KERNELS_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define UNSTICK_EXPORT __attribute__((visibility("default")))

// A caller's memory, and the part of a tensor that it holds.
typedef struct {
  void* data;
  uint64_t element_size;
  uint64_t count;
  // 0 if the elements are packed. Otherwise `view` holds that many extents,
  // then that many signed strides in bytes.
  uint64_t view_rank;
  const uint64_t* view;
  // 0 for the flat range from `start`. Otherwise `box` holds the tensor's
  // shape, the box's offset and its extent, of that many numbers each.
  uint64_t box_rank;
  const uint64_t* box;
  uint64_t start;
  int64_t gpu;
  void* stream;  // Where the caller's earlier work on it is.
} unstick_shard;

// Grows whenever a declaration here changes.
UNSTICK_EXPORT int unstick_abi_version(void);

// The instruction set in use, or null if its kernel fails the self-check.
UNSTICK_EXPORT const char* unstick_cpu_target(void);

// The message of this thread's last call.
UNSTICK_EXPORT const char* unstick_last_error(void);

UNSTICK_EXPORT int unstick_gpu_uuid(int ordinal, char uuid[64]);
UNSTICK_EXPORT int unstick_gpu_of(const void* pointer, int* ordinal);

// Maps a sidecar's GPU buffer at `data`, until `handle` is closed.
UNSTICK_EXPORT int unstick_import(int ordinal, int fd, uint64_t size,
                                  int writable, void** handle, void** data);
UNSTICK_EXPORT void unstick_close(void* handle);

// Comes before the calls below, for shards on a GPU or in pinned memory.
UNSTICK_EXPORT int unstick_await_streams(const unstick_shard* shards,
                                         uint64_t count, double timeout);

// Fills one chunk of a stream. `entries` has a row of offset, count and
// element size for each shard.
UNSTICK_EXPORT int unstick_gather(const unstick_shard* shards,
                                  const uint64_t* entries, uint64_t count,
                                  uint64_t offset, void* chunk, uint64_t size,
                                  int ordinal);

// `pieces` has a row for each unstick.v1.Piece, in the order of its fields.
// The buffer is only read. If a piece is out of bounds, nothing is written.
UNSTICK_EXPORT int unstick_scatter(const unstick_shard* shards, uint64_t count,
                                   const uint64_t* pieces, uint64_t piece_count,
                                   void* buffer, uint64_t size, int ordinal);

// The same, and then unstick_digest.
UNSTICK_EXPORT int unstick_scatter_and_digest(const unstick_shard* shards,
                                              uint64_t count,
                                              const uint64_t* pieces,
                                              uint64_t piece_count,
                                              void* buffer, uint64_t size,
                                              int ordinal, void* digests);

// As unstick_scatter, for a batch that is a delta.
UNSTICK_EXPORT int unstick_patch(const unstick_shard* shards, uint64_t count,
                                 const uint64_t* pieces, uint64_t piece_count,
                                 const void* code, uint64_t size);

// Writes 16 bytes for each shard.
UNSTICK_EXPORT int unstick_digest(const unstick_shard* shards, uint64_t count,
                                  void* digests);

// For each shard, the least fp8 exponent that its masters allow. One whose
// elements have not 4 bytes gets the least of all.
UNSTICK_EXPORT int unstick_exponents(const unstick_shard* shards,
                                     uint64_t count, int64_t* exponents);

// 1 if fp8 is for a tensor of `rank` dimensions that is not tied, by the
// patterns of unstick.v1.Settings.quantize, and otherwise 0.
UNSTICK_EXPORT int unstick_is_quantized(const char* name, uint64_t rank,
                                        const char* const* patterns,
                                        uint64_t count);

// Each shard is packed bf16 in host memory, whose second half holds as many
// e4m3 bytes. It is filled with their values, at its exponent.
UNSTICK_EXPORT void unstick_widen(const unstick_shard* shards, uint64_t count,
                                  const int64_t* exponents);

typedef struct {
  const char* name;  // UTF-8. Wrapper parts are ignored.
  uint64_t seed;
  uint64_t mode;  // A number of unstick.v1.Mode.
  uint64_t redraw_every;
  uint64_t step;
  uint64_t fp8;  // If not 0, the result is e4m3 with this exponent.
  int64_t exponent;
} unstick_rounding;

// Rounds one packed fp32 shard to packed bf16, fp16 or e4m3. If `tally`
// is not null, it receives the digest's low and high words, then changed
// (against `previous`, which may be null), on grid, saturated, non-finite and
// the first such index. An overflow of fp16 is both saturated and non-finite.
// All lie where the masters do. A `threads` of 0 means the default.
UNSTICK_EXPORT int unstick_round(const unstick_shard* masters,
                                 const unstick_rounding* rounding, void* served,
                                 const void* previous, uint64_t* tally,
                                 int threads);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*, readability-identifier-naming)

#endif  // UNSTICK_CLIENTS_C_UNSTICK_KERNELS_H_
