// What two cores can do on these workloads with nothing else in the way. Driven by cpp_floor.py.
//   g++ -O3 -march=native -std=c++17 -fopenmp -shared -fPIC floor.cpp -o libfloor.so
// Needs AVX2. Buffers are reused, bags have one length, and every looked-up key is resident.
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#ifndef AHEAD
#define AHEAD 32  // Prefetch distance, in ids.
#endif
#ifndef HINT
#define HINT _MM_HINT_T1
#endif

using i64 = int64_t;
using u64 = uint64_t;
using u32 = uint32_t;

constexpr int kDim = 64, kThreads = 2, kWays = 5;

// One cache line of the key -> row index; a full bucket spills into the next.
struct alignas(64) Bucket {
  i64 keys[kWays];
  u32 slots[kWays];
  u32 used;
};

struct Table {      // Mirrored in cpp_floor.py.
  Bucket* buckets;  // Null for an un-hashed table, whose keys are row numbers.
  i64 n_buckets;
  char* rows;
  float* accumulator;
  i64 bits, rowwise;
};

namespace {

#ifdef __AVX512F__
using Vector = __m512;
#define SIMD(name) _mm512_##name
inline float total(Vector x) { return _mm512_reduce_add_ps(x); }
inline __m512i widen(const char* p) { return _mm512_cvtepu8_epi32(_mm_loadu_si128((__m128i*)p)); }
inline u32 equal(const Bucket* b, i64 key) {
  return _mm512_cmpeq_epi64_mask(_mm512_load_si512(b), _mm512_set1_epi64(key));
}
#else
using Vector = __m256;
#define SIMD(name) _mm256_##name
inline float total(Vector x) {
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}
inline __m256i widen(const char* p) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i*)p)); }
inline u32 equal(const Bucket* b, i64 key) {
  const __m256i four = _mm256_cmpeq_epi64(_mm256_load_si256((__m256i*)b), _mm256_set1_epi64x(key));
  return _mm256_movemask_pd(__m256d(four)) | (b->keys[4] == key) << 4;
}
#endif

constexpr int kWidth = sizeof(Vector) / 4, kVectors = kDim / kWidth;

struct Row {
  Vector v[kVectors] = {};
  void add(const float* p) {
    for (int k = 0; k < kVectors; ++k) v[k] += SIMD(loadu_ps)(p + kWidth * k);
  }
  void stream(float* p) const {
    for (int k = 0; k < kVectors; ++k) SIMD(stream_ps)(p + kWidth * k, v[k]);
  }
};

template <int Bytes>
[[gnu::always_inline]] inline void prefetch(const void* p) {
  for (int b = 0; b < Bytes; b += 64) _mm_prefetch((const char*)p + b, HINT);
  if (Bytes % 64) _mm_prefetch((const char*)p + Bytes - 1, HINT);
}

inline u64 hash(i64 key) {
  u64 x = u64(key) * 0xD6E8FEB86659FD93ull;
  return (x ^ x >> 32) * 0xD6E8FEB86659FD93ull;
}
inline Bucket* home(const Table& t, i64 key) { return t.buckets + ((hash(key) >> 32) * t.n_buckets >> 32); }
inline Bucket* next(const Table& t, Bucket* b) { return ++b == t.buckets + t.n_buckets ? t.buckets : b; }
inline u32 match(const Bucket* b, i64 key) { return equal(b, key) & ((1 << b->used) - 1); }

void probe(const Table& t, const i64* keys, i64 n, u32* slots) {
  if (!t.buckets) return void(std::copy_n(keys, n, slots));
  for (i64 i = 0; i < n; ++i) {
    prefetch<64>(home(t, keys[std::min(i + 2 * AHEAD, n - 1)]));
    Bucket* b = home(t, keys[i]);
    u32 hit;
    while (!(hit = match(b, keys[i])) && b->used == kWays) b = next(t, b);
    slots[i] = hit ? b->slots[__builtin_ctz(hit)] : 0;
  }
}

// As probe(), but visits the index once per distinct key.
void dedup_probe(const Table& t, const i64* keys, i64 n, u32* slots) {
  static thread_local std::vector<u32> seen_buffer;
  static thread_local std::vector<i64> unique_buffer;
  const int log2 = 64 - __builtin_clzll(n);
  seen_buffer.assign(size_t(1) << log2, 0);
  unique_buffer.resize(n + 1);
  u32 *seen = seen_buffer.data(), count = 0, mask = (1u << log2) - 1;
  i64* unique = unique_buffer.data();  // 1-based.
  for (i64 i = 0; i < n; ++i) {
    u32 at = hash(keys[i]) >> (64 - log2);
    while ((seen[at] != 0) & (unique[seen[at]] != keys[i])) at = (at + 1) & mask;
    const bool fresh = !seen[at];
    count += fresh;
    slots[i] = seen[at] += fresh * count;
    unique[slots[i]] = keys[i];
  }
  probe(t, unique + 1, count, seen + 1);
  for (i64 i = 0; i < n; ++i) slots[i] = seen[slots[i]];
}

// Quantized rows use torch's fused layout: codes, then scale and bias (f32 for 8 bits, else f16).
template <int Bits>
void pool(const char* rows, const u32* slots, i64 bags, i64 bag, float* out) {
  constexpr i64 kStride = Bits == 32 ? 256 : Bits == 8 ? 72 : 36;
  const i64 last = bags * bag - 1;
  for (i64 b = 0, i = 0; b < bags; ++b) {
    Row sum;
    float bias = 0;
    for (const i64 end = i + bag; i < end; ++i) {
      prefetch<kStride>(rows + kStride * slots[std::min(i + AHEAD, last)]);
      const char* p = rows + kStride * slots[i];
      if constexpr (Bits == 32) {
        sum.add((const float*)p);
      } else if constexpr (Bits == 8) {
        const float* params = (const float*)(p + 64);
        for (int k = 0; k < kVectors; ++k) sum.v[k] += params[0] * SIMD(cvtepi32_ps)(widen(p + kWidth * k));
        bias += params[1];
      } else {
        const __m128 params = _mm_cvtph_ps(_mm_loadu_si32(p + 32));
#ifdef __AVX512F__
        const __m512 levels = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        const __m512 values = levels * params[0] + params[1];
        for (int k = 0; k < 2; ++k) {
          const __m512i codes = widen(p + kWidth * k);
          sum.v[2 * k] += _mm512_permutexvar_ps(codes, values);  // Even columns.
          sum.v[2 * k + 1] += _mm512_permutexvar_ps(_mm512_srli_epi32(codes, 4), values);
        }
#else
        for (int k = 0; k < kVectors; ++k) {
          const __m256i codes = _mm256_srlv_epi32(_mm256_broadcastd_epi32(_mm_loadu_si32(p + 4 * k)),
                                                  _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
          sum.v[k] += params[0] * _mm256_cvtepi32_ps(codes & _mm256_set1_epi32(15));
        }
        bias += params[1];
#endif
      }
    }
    if constexpr (Bits == 8 || (Bits == 4 && kWidth == 8))
      for (auto& v : sum.v) v += bias;
#ifdef __AVX512F__
    if constexpr (Bits == 4) {
      const __m512i zip = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      const Row split = sum;
      for (int k = 0; k < 4; ++k)
        sum.v[k] = _mm512_permutex2var_ps(split.v[k & 2], _mm512_add_epi32(zip, _mm512_set1_epi32(k % 2 * 8)),
                                          split.v[k | 1]);
    }
#endif
    sum.stream(out + b * kDim);
  }
  _mm_sfence();
}

void lookup(const Table& t, const i64* keys, i64 bags, i64 bag, bool dedup, u32* slots, float* out) {
  (dedup ? dedup_probe : probe)(t, keys, bags * bag, slots);
  (t.bits == 32 ? pool<32> : t.bits == 8 ? pool<8> : pool<4>)(t.rows, slots, bags, bag, out);
}

// Exact Adagrad on the rows with (slot & mask) == owner: radix sort by slot, reduce, update once.
void update(const Table& t, const u32* slots, i64 bags, i64 bag, const float* upstream, u32 mask, u32 owner,
            float rate, float eps) {
  struct Use {
    u32 slot, bag;
  };
  static thread_local std::vector<Use> buffer;
  buffer.resize(2 * (bags * bag + 1));
  Use *uses = buffer.data(), *other = uses + bags * bag + 1;
  i64 n = 0;
  u32 all = 1;
  for (u32 b = 0; b < bags; ++b)
    for (i64 j = 0; j < bag; ++j) {
      const u32 slot = slots[b * bag + j];
      uses[n] = {slot, b};
      n += (slot & mask) == owner;
      all |= slot;
    }
  for (int shift = 0; u64(all) >> shift; shift += 11) {
    u32 start[2049] = {};
    for (i64 i = 0; i < n; ++i) ++start[(uses[i].slot >> shift & 2047) + 1];
    for (int d = 0; d < 2048; ++d) start[d + 1] += start[d];
    for (i64 i = 0; i < n; ++i) other[start[uses[i].slot >> shift & 2047]++] = uses[i];
    std::swap(uses, other);
  }
  Use* runs = other;  // {slot, end of its run in uses}
  i64 n_runs = 0;
  uses[n].slot = ~0u;
  for (u32 i = 0; i < n; ++i) {
    runs[n_runs] = {uses[i].slot, i + 1};
    n_runs += uses[i].slot != uses[i + 1].slot;
  }
  float* weights = (float*)t.rows;
  for (i64 r = 0, i = 0; r < n_runs; ++r) {
    const i64 soon = runs[std::min(r + 8, n_runs - 1)].slot, slot = runs[r].slot;
    prefetch<256>(weights + soon * kDim);
    t.rowwise ? prefetch<4>(t.accumulator + soon) : prefetch<256>(t.accumulator + soon * kDim);
    Row g;
    for (; i < runs[r].bag; ++i) {
      prefetch<256>(upstream + uses[std::min(i + 12, n - 1)].bag * kDim);
      g.add(upstream + uses[i].bag * kDim);
    }
    Vector *w = (Vector*)(weights + slot * kDim), *v = g.v;
    if (t.rowwise) {
      Vector squares = v[0] * v[0];
      for (int k = 1; k < kVectors; ++k) squares += v[k] * v[k];
      const float scale = rate / (__builtin_sqrtf(t.accumulator[slot] += total(squares) / kDim) + eps);
      for (int k = 0; k < kVectors; ++k) w[k] -= scale * v[k];
    } else {
      Vector* a = (Vector*)(t.accumulator + slot * kDim);
      for (int k = 0; k < kVectors; ++k) w[k] -= rate * v[k] / (SIMD(sqrt_ps)(a[k] += v[k] * v[k]) + eps);
    }
  }
}

}  // namespace

extern "C" {

// Forward pass, then Adagrad if upstream is not null. keys: [n_tables, bags, bag].
void step(const Table* tables, i64 n_tables, const i64* keys, i64 bags, i64 bag, i64 dedup, u32* slots,
          float* out, const float* upstream, float rate, float eps) {
#pragma omp parallel num_threads(kThreads)
  if (n_tables == 1) {
    const i64 me = omp_get_thread_num(), share = bags / kThreads, first = me * share;
    lookup(*tables, keys + first * bag, share, bag, dedup, slots + first * bag, out + first * kDim);
#pragma omp barrier
    if (upstream) update(*tables, slots, bags, bag, upstream, kThreads - 1, me, rate, eps);
  } else {
    // All lookups finish before any update, as they must with a dense model in between.
#pragma omp for schedule(dynamic)
    for (i64 t = 0; t < n_tables; ++t)
      lookup(tables[t], keys + t * bags * bag, bags, bag, dedup, slots + t * bags * bag,
             out + t * bags * kDim);
#pragma omp for schedule(dynamic)
    for (i64 t = 0; t < (upstream ? n_tables : 0); ++t)
      update(tables[t], slots + t * bags * bag, bags, bag, upstream + t * bags * kDim, 0, 0, rate, eps);
  }
}

// Index the absent keys as rows first_slot.. on one thread, and copy their values on another.
void insert(const Table* t, const i64* keys, i64 n, i64 first_slot, const float* values) {
#pragma omp parallel sections num_threads(kThreads)
  {
    for (i64 i = 0; i < n; ++i) {
      prefetch<64>(home(*t, keys[std::min(i + AHEAD, n - 1)]));
      Bucket* b = home(*t, keys[i]);
      u32 hit;
      while (!(hit = match(b, keys[i])) && b->used == kWays) b = next(*t, b);
      if (!hit) b->keys[b->used] = keys[i], b->slots[b->used++] = first_slot + i;
    }
#pragma omp section
    if (values) std::memcpy(t->rows + first_slot * 256, values, n * 256);
  }
}

float stream_read(const float* data, i64 rows) {
  float result = 0;
#pragma omp parallel num_threads(kThreads) reduction(+ : result)
  {
    Row sum;
#pragma omp for
    for (i64 r = 0; r < rows; ++r) {
      prefetch<256>(data + std::min(r + AHEAD, rows - 1) * kDim);
      sum.add(data + r * kDim);
    }
    for (const Vector v : sum.v) result += total(v);
  }
  return result;
}
}
