/* Which probabilities dropout keeps: a pure function of the seed, the row and the key, so that every loop and tiling
 * draws the same mask. Compiled as C11 and as HIP, so it includes nothing. */
#ifndef FAR_KERNELS_DROPOUT_H
#define FAR_KERNELS_DROPOUT_H

#ifdef FAR_DEVICE
#define FAR_PORTABLE FAR_DEVICE
#else
#define FAR_PORTABLE static inline
#endif

/* Two words, or one row's draws would be another's, shifted. */
typedef struct far_row_seed {
  unsigned start, salt;
} far_row_seed;

/* Number `row` of the SplitMix64 sequence that starts at `seed` and skips `offset`. `row` is an index into the LSE. */
FAR_PORTABLE far_row_seed far_seed_row(unsigned long long seed, unsigned long long offset, unsigned long long row) {
  unsigned long long bits = seed + (offset + row) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111ebULL;
  bits ^= bits >> 31;
  const far_row_seed result = {(unsigned)bits, (unsigned)(bits >> 32)};
  return result;
}

/* Uniform over 32 bits. The key is kept if this is at least the threshold, dropout_p * 2^32 rounded down. Philox would
 * take ten times the multiplications, which RDNA does at a quarter of its rate. */
FAR_PORTABLE unsigned far_dropout_draw(far_row_seed row, unsigned key) {
  unsigned bits = row.start + key * 0x9e3779b9U;
  bits = (bits ^ bits >> 16) * 0x7feb352dU ^ row.salt;
  return (bits ^ bits >> 15) * 0x846ca68bU;
}

#endif
