#include "kernels/core/reference.h"

namespace unstick {

Tally ReferencePass(const PassJob& job, Draw draw) {
  Tally tally;
  for (uint64_t row = 0; row < job.strip.rows; ++row) {
    const Run run = RunOf(job, row, 0, job.strip.length);
    for (uint64_t i = 0; i < run.length; ++i) {
      const uint64_t index = run.first + i;
      uint64_t bits = 0;
      if (job.rounded) {
        const PhiloxWords block =
            DitherBlock(job.key, draw.tick, index / kDithersPerBlock);
        bits = RoundElement(job, run, i, draw,
                            DitherAt(block, index % kDithersPerBlock), tally);
      } else {
        bits = KeepElement(run, i, job.dtype, tally);
      }
      tally.digest.Add(DigestTerm(bits, index));
    }
  }
  return tally;
}

}  // namespace unstick
