// Adding up gradients.
#pragma once

#include "cpu/simd/read.h"

namespace jaxemb::cpu::JAXEMB_ISA {

// Groups are summed, and then used, this many at a time. Each stage is then a short loop.
inline constexpr int kHandful = 32;

// The summed gradients of a handful of groups, padded to whole vectors.
class Sums {
 public:
  JAXEMB_HD Sums(float* room, int64_t dim)
      : data_(room),
        pitch_(CeilDiv(dim, kWidth) * kWidth),
        limit_(Min<int64_t>(kHandful, SumRoom(dim) / pitch_)) {}

  JAXEMB_HD int64_t limit() const { return limit_; }
  JAXEMB_HD float* operator[](int64_t i) const { return data_ + i * pitch_; }

 private:
  float* data_;
  int64_t pitch_, limit_;
};

template <class TileType>
JAXEMB_HD void AddTerm(TileType tile, const float* row, float weight, FloatVector* sum) {
  AddRow(tile, Float32({}, reinterpret_cast<const uint8_t*>(row)), weight, sum);
}

[[gnu::noinline]] inline void SumGroups(const Gradient& gradient, const Groups& groups, Selection selection,
                                        const Sums sums) {
  const float* const cotangent = gradient.cotangent;
  const int64_t dim = gradient.dim;
  const Term* const terms = groups.terms;
  const uint32_t* const starts = groups.starts;
  ForEachTile(dim, [&](auto tile) JAXEMB_INLINE_LAMBDA {
    const TileBytes<Float32, decltype(tile)> bytes(tile, dim * sizeof(float));
    for (int64_t i = 0; i < selection.count; ++i) {
      const uint32_t group = selection.groups[i];
      const Term *term = terms + starts[group], *const last = terms + starts[group + 1];
      FloatVector sum[tile.kVectors] = {};
      do {
        bytes.Prefetch(cotangent + term[kTermsAhead].source * dim);
        AddTerm(tile, cotangent + term->source * dim, term->weight, sum);
      } while (++term < last);
      tile.ForEach([&](auto, int v, int64_t column)
                       JAXEMB_INLINE_LAMBDA { Lanes<false>{}.Store(sums[i] + column, sum[v]); });
    }
  });
}

JAXEMB_HD void CopyFloats(const float* from, float* to, int64_t count) {
  ForEachVector(count, [&](auto lanes, int64_t column)
                           JAXEMB_INLINE_LAMBDA { lanes.Store(to + column, lanes.Load(from + column)); });
}

// Of a padded sum.
JAXEMB_HD float SquaredNorm(const float* row, int64_t dim) {
  FloatVector sum{};
  ForEachVector(dim, [&](auto lanes, int64_t column) JAXEMB_INLINE_LAMBDA {
    const FloatVector x = lanes.Used(Lanes<false>{}.Load(row + column));
    sum = lanes.Fma(x, x, sum);
  });
  return Arithmetic::Total(sum);
}

inline void Coalesce(const CoalesceCall& call, const Groups& groups, float* out, float* room) {
  const int64_t dim = call.gradient.dim;
  const Sums sums(room, dim);
  for (int64_t first = 0; first < groups.count; first += sums.limit()) {
    const int64_t count = Min(sums.limit(), groups.count - first);
    uint32_t numbers[kHandful];
    for (int i = 0; i < kHandful; ++i) numbers[i] = first + i;
    SumGroups(call.gradient, groups, {numbers, count}, sums);
    for (int64_t i = 0; i < count; ++i) {
      if (call.squared_norms) {
        out[first + i] = SquaredNorm(sums[i], dim);
      } else {
        CopyFloats(sums[i], out + (first + i) * dim, dim);
      }
    }
  }
}

struct Addend {
  int32_t segment;
  Term term;
};

// Adds terms to their segments' rows, in order. A run of one segment stays in registers.
[[gnu::noinline]] inline void Scatter(const Gradient& gradient, const Addend* addends, int64_t count,
                                      float* out) {
  const float* const cotangent = gradient.cotangent;
  const int64_t dim = gradient.dim;
  for (int64_t first = 0; first < count; first += kHandful) {
    const Addend *const begin = addends + first, *const end = addends + Min<int64_t>(first + kHandful, count);
    ForEachTile(dim, [&](auto tile) JAXEMB_INLINE_LAMBDA {
      const TileBytes<Float32, decltype(tile)> bytes(tile, dim * sizeof(float));
      for (const Addend* addend = begin; addend < end;) {
        const int32_t segment = addend->segment;
        float* const total = out + segment * dim;
        bytes.Prefetch(out + addend[kTermsAhead / 2].segment * dim);
        FloatVector sum[tile.kVectors];
        tile.ForEach([&](auto lanes, int v, int64_t column)
                         JAXEMB_INLINE_LAMBDA { sum[v] = lanes.Load(total + column); });
        do {
          bytes.Prefetch(cotangent + addend[kTermsAhead].term.source * dim);
          AddTerm(tile, cotangent + addend->term.source * dim, addend->term.weight, sum);
        } while (++addend < end && addend->segment == segment);
        tile.ForEach([&](auto lanes, int v, int64_t column)
                         JAXEMB_INLINE_LAMBDA { lanes.Store(total + column, sum[v]); });
      }
    });
  }
}

inline void SegmentSum(const SegmentSumCall& call, Interval positions, Interval segments, float* out) {
  const Gradient gradient = call.gradient;
  const int32_t* const ids = call.segments;
  const uint32_t first = segments.begin, width = segments.end - segments.begin;
  __builtin_memset(out + first * gradient.dim, 0, width * gradient.dim * sizeof(float));
  Addend addends[kBlock + kTermsAhead];
  for (int64_t at = positions.begin; at < positions.end;) {
    int64_t count = 0;
    for (; at < positions.end && count < kBlock; ++at) {
      const int32_t source = gradient.source(at), segment = ids[at];
      addends[count] = {segment, {Sources::Row(source), gradient.weight(at)}};
      count += (segment - first < width) & gradient.real(source);
    }
    for (int i = 0; i < kTermsAhead; ++i) addends[count + i] = {};
    Scatter(gradient, addends, count, out);
  }
}

}  // namespace jaxemb::cpu::JAXEMB_ISA
