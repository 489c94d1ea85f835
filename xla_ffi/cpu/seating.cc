#include "cpu/seating.h"

#include <bit>
#include <cstring>
#include <utility>

namespace jaxemb::cpu {
namespace {

constexpr uint32_t kServed = ~0u;  // In place of a bucket.
constexpr int kClaimsAhead = 8;

template <class T>
void PrefetchBucket(const T* array, uint32_t bucket) {
  const char* data = reinterpret_cast<const char*>(array + int64_t{bucket} * kBucketSlots);
  for (size_t at = 0; at < kBucketSlots * sizeof(T); at += 64) __builtin_prefetch(data + at, 0, 2);
}

// Writes a part's claims in order of bucket, then key. They lie between two buckets, and are spread evenly.
template <class Claim>
void SortPart(const Partition<Claim>& partition, int64_t part, uint32_t lowest, uint32_t highest,
              Claim* sorted) {
  const int64_t size = partition.size(part);
  const int shift = std::bit_width(uint64_t(highest - lowest) / (2 * size));
  std::vector<uint32_t> ends(((highest - lowest) >> shift) + 1);
  partition.ForEach(part, [&](const Claim& claim) { ++ends[(claim.bucket - lowest) >> shift]; });
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), 0u);
  partition.ForEach(part,
                    [&](const Claim& claim) { sorted[ends[(claim.bucket - lowest) >> shift]++] = claim; });

  // A bin is small, so each claim's place is counted: comparisons that branch would be mispredicted.
  const auto rank = [](const Claim& claim) { return std::pair(claim.bucket, int64_t(claim.key)); };
  uint32_t begin = 0;
  for (const uint32_t end : ends) {
    const std::span bin(sorted + std::exchange(begin, end), sorted + end);
    if (bin.size() < 2) continue;
    if (Claim copies[2 * kBucketSlots]; bin.size() > std::size(copies)) {
      std::ranges::sort(bin, {}, rank);
    } else {
      const std::span unsorted(copies, std::copy(bin.begin(), bin.end(), copies));
      for (const Claim& claim : unsorted) {
        int64_t before = 0;
        if (shift == 0) {
          for (const Claim& other : unsorted) before += KeyLess(other.key, claim.key);
        } else {
          for (const Claim& other : unsorted)
            before += (other.bucket < claim.bucket) |
                      ((other.bucket == claim.bucket) & KeyLess(other.key, claim.key));
        }
        bin[before] = claim;
      }
    }
  }
}

}  // namespace

Seating::Seating(const Index& index, const Grouping& grouping, int32_t* slots)
    : index_(index),
      hasher_(index.hasher()),
      grouping_(grouping),
      slots_(slots),
      claims_(grouping.id_count()),
      counts_(grouping.parts()) {}

// `choose(claim, place)` gives a bucket. `serve(claimants)` is given one bucket's, and marks those it serves.
// Returns how many claims were not served, having moved them to the front.
template <class Choose, class Serve>
int64_t Seating::Round(const Threads& threads, std::span<Claim> claims, Reads reads, bool evicting,
                       const Choose& choose, const Serve& serve) {
  const int64_t size = claims.size(), buckets = index_.buckets();
  if (size == 0) return 0;
  const int64_t parts = std::min(PartsFor(evicting ? 16 * size : 2 * size), buckets);
  const Ranges ranges(buckets, parts);
  const auto classify = [&](int64_t begin, int64_t end, uint32_t* part) {
    for (int64_t i = begin; i < end; ++i) {
      if (reads != Reads::kNothing) {
        const Place soon = PlaceOf(claims[std::min(i + kClaimsAhead, end - 1)]);
        for (const uint32_t bucket : {soon.first(), soon.second}) {
          PrefetchBucket(index_.digests, bucket);
          if (reads == Reads::kStamps) PrefetchBucket(index_.stamps, bucket);
        }
      }
      claims[i].bucket = choose(claims[i], PlaceOf(claims[i]));
      part[i - begin] = ranges.of(claims[i].bucket);
    }
  };
  const Partition<Claim> partition(
      threads, size, parts, classify, [claims](int64_t i) { return claims[i]; },
      reads == Reads::kStamps ? 512 : 8192);
  const auto prefetch = [&](const Claim& claim) {
    PrefetchBucket(index_.digests, claim.bucket);
    if (!evicting) {
      return __builtin_prefetch(index_.keys + int64_t{claim.bucket} * kBucketSlots + FirstTry(PlaceOf(claim)),
                                1, 2);
    }
    PrefetchBucket(index_.stamps, claim.bucket);
    PrefetchBucket(index_.keys, claim.bucket);
  };
  std::vector<int64_t> waiting(parts);
  threads.For(parts, [&](int64_t part) {
    const int64_t count = partition.size(part), ahead = evicting ? kClaimsAhead : 8 * kClaimsAhead;
    if (count == 0) return;
    const Scratch<Claim> sorted(count);
    SortPart(partition, part, ranges.first(part), ranges.first(part + 1), sorted.data());
    for (int64_t begin = 0, end, fetched = 0; begin < count; begin = end) {
      for (end = begin + 1; end < count && sorted[end].bucket == sorted[begin].bucket;) ++end;
      for (; fetched < std::min(end + ahead, count); ++fetched) prefetch(sorted[fetched]);
      serve(std::span(&sorted[begin], end - begin));
    }
    // The claims that have evicted are wanted again, so all go back: the waiting ones first.
    Claim* const own = &claims[partition.offset(part)];
    const auto waits = [](const Claim& claim) { return claim.bucket != kServed; };
    waiting[part] =
        std::partition_copy(&sorted[0], &sorted[count], own, std::reverse_iterator(own + count), waits)
            .first -
        own;
  });
  int64_t total = 0;
  for (int64_t part = 0; part < parts; ++part) {
    for (int64_t i = 0; i < waiting[part]; ++i)
      std::swap(claims[total++], claims[partition.offset(part) + i]);
  }
  return total;
}

// Returns how many claims freed a slot, having moved them to the front.
int64_t Seating::Evict(const Threads& threads, std::span<Claim> claims) {
  if (index_.eviction == Eviction::kNone || claims.empty()) return 0;
  const Kernels& cpu = kernels();
  const int64_t buckets = index_.buckets();
  const auto score = [&](int64_t bucket) {
    return cpu.lowest_score(index_, bucket * kBucketSlots, kBucketSlots);
  };
  const auto serve = [&](std::span<Claim> claimants) {
    for (Claim& claim : claimants) {
      const int32_t victim =
          cpu.victim(index_, int64_t{claim.bucket} * kBucketSlots, VictimSlots(index_.buckets()));
      if (victim == kAbsent) return;
      Free(index_, victim);
      claim.bucket = kServed;
    }
  };
  FlipPins(threads);
  int64_t waiting = claims.size();
  for (int round = 0; round < kEvictionRounds; ++round) {
    // Where keys would look at most of the buckets, one pass over them all is cheaper.
    const bool survey = 4 * waiting >= buckets;
    std::vector<uint32_t> surveyed(survey ? buckets : 0);
    threads.ForPieces(surveyed.size(), 2048, [&](int64_t begin, int64_t end) {
      for (int64_t bucket = begin; bucket < end; ++bucket) surveyed[bucket] = score(bucket);
    });
    const auto choose = [&](const Claim&, Place place) {
      const auto lowest = [&](uint32_t bucket) { return survey ? surveyed[bucket] : score(bucket); };
      return VictimBucket(place, buckets, lowest(place.first()), lowest(place.second));
    };
    waiting =
        Round(threads, claims.first(waiting), survey ? Reads::kNothing : Reads::kStamps, true, choose, serve);
  }
  FlipPins(threads);
  std::rotate(claims.begin(), claims.begin() + waiting, claims.end());
  return claims.size() - waiting;
}

void Seating::FlipPins(const Threads& threads) {
  threads.For(grouping_.parts(), [&](int64_t part) {
    for (const int32_t slot : std::span(slots_ + grouping_.first_id(part), grouping_[part].count)) {
      if (slot != kAbsent) index_.stamps[slot].count ^= kPinned;
    }
  });
}

void Seating::Occupy(Claim& claim, Place place, int32_t slot) {
  index_.digests[slot] = place.digest;
  index_.keys[slot] = claim.key;
  slots_[claim.id] = slot;
  claim.bucket = kServed;
}

int64_t Seating::FollowHints(const Threads& threads, std::span<Claim> claims, const int32_t* hints) {
  const auto hinted = [&](const Claim& claim) { return uint32_t(hints[claim.id]) / kBucketSlots; };
  const auto choose = [&](const Claim& claim, Place place) {
    return hinted(claim) == place.second ? place.second : place.first();
  };
  return Round(threads, claims, Reads::kNothing, false, choose, [&](std::span<Claim> claimants) {
    for (Claim& claim : claimants) {
      if (hinted(claim) == claim.bucket && index_.digests[hints[claim.id]] == 0)
        Occupy(claim, PlaceOf(claim), hints[claim.id]);
    }
  });
}

int64_t Seating::Seat(const Threads& threads, std::span<Claim> claims, int round) {
  const auto free_slots = kernels().free_slots;
  const auto choose = [&](const Claim&, Place place) {
    const auto room = [&](uint32_t bucket) { return round ? std::popcount(free_slots(index_, bucket)) : 0; };
    return SeatingBucket(place, round, room(place.first()), room(place.second));
  };
  return Round(threads, claims, round ? Reads::kDigests : Reads::kNothing, false, choose,
               [&](std::span<Claim> claimants) {
                 uint64_t free = free_slots(index_, claimants[0].bucket);
                 for (Claim& claim : claimants.first(
                          std::clamp<int64_t>(std::popcount(free) - Reserve(round), 0, claimants.size()))) {
                   const Place place = PlaceOf(claim);
                   const int offset =
                       (FirstTry(place) + std::countr_zero(std::rotr(free, FirstTry(place)))) % kBucketSlots;
                   free &= ~(uint64_t{1} << offset);
                   Occupy(claim, place, claim.bucket * kBucketSlots + offset);
                 }
               });
}

bool Seating::Run(const Threads& threads, const int32_t* hints) {
  int64_t offered = 0;
  for (int64_t part = 0; part < grouping_.parts(); ++part) {
    std::memmove(&claims_[offered], &claims_[grouping_.first_id(part)], counts_[part].value * sizeof(Claim));
    offered += counts_[part].value;
  }
  const std::span<Claim> claims(claims_.data(), offered);
  Counters& counters = *index_.counters;
  const int64_t room =
      std::min<int64_t>(offered, index_.capacity - std::min<uint64_t>(counters.size, index_.capacity));
  if (room > 0 && room < offered) {
    std::nth_element(claims.begin(), claims.begin() + room, claims.end(),
                     [](const Claim& a, const Claim& b) { return KeyLess(a.key, b.key); });
  }
  const int64_t evicted = Evict(threads, claims.subspan(room));
  int64_t waiting = room + evicted;
  if (hints) waiting = FollowHints(threads, claims.first(waiting), hints);
  for (int round = 0; round < kSeatingRounds; ++round) waiting = Seat(threads, claims.first(waiting), round);

  const int64_t seated = room + evicted - waiting;
  counters.size += seated - evicted;
  counters.inserted += seated;
  counters.evicted += evicted;
  counters.refused += offered - seated;
  return seated > 0;
}

}  // namespace jaxemb::cpu
