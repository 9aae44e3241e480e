// State shared by the scheduler (machine.cpp) and the generated instruction handlers.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

using u8 = uint8_t; using u16 = uint16_t; using u32 = uint32_t; using u64 = uint64_t;
using s8 = int8_t; using s16 = int16_t; using s32 = int32_t; using s64 = int64_t;

struct Warp;
struct Instr;
using Handler = void (*)(Warp&, const Instr&, u32 mask);
enum Kind : s32 { PLAIN, BRANCH, BARRIER, EXIT, SHARED_BARRIER };  // the last doesn't order global memory
enum Access : s32 { READ, WRITE, SYNC_READ, ATOMIC };

// Mirrored field by field in kernel.py.
struct Instr {
  Handler run;
  s64 offset[2];
  s32 kind, guard, negated, target, rejoin, outputs, operands, cost, latency;
  s32 slot[21];
};

struct Fault { std::string text; s32 other_pc = -1; };

struct Warp {
  struct Path { s32 pc, rejoin; u32 mask; };
  u64* registers;
  u8 *shared, *local;
  const u8* params;
  u32 shared_size, local_size, index, live;
  s32 pc, extra_latency;
  std::vector<Path> paths;
  std::vector<u32> ready;
  u32 floor, horizon, slots;
  // Each checks and counts one warp-wide access, then gives a host pointer per active lane.
  void (*global)(Warp&, const u64* base, s64 offset, u32 mask, u32 bytes, Access, u8** out);
  void (*store)(Warp&, u8* to, const void* from, u32 bytes);
  void (*scratch)(Warp&, const u64* base, s64 offset, u32 mask, u32 bytes, u8** out);
  void (*acquire)();
  u64* operator[](s32 slot) { return registers + 32 * size_t(slot); }
};

#define ACTIVE(l, mask) for (u32 rest_ = mask, l; rest_ && (l = __builtin_ctz(rest_), 1); rest_ &= rest_ - 1)

template <class F> inline void lanes(u32 mask, F f) {
  if (mask == ~0u) {
#pragma GCC ivdep
    for (u32 l = 0; l < 32; l++) f(l);
  } else {
    ACTIVE(l, mask) f(l);
  }
}

template <class To, class From> inline To bits(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
inline float get_f32(u64 x) { return bits<float>(u32(x)); }
inline double get_f64(u64 x) { return bits<double>(x); }
inline float get_f16(u64 x) { return bits<_Float16>(u16(x)); }
inline float get_bf16(u64 x) { return get_f32(x << 16); }
inline float get_tf32(u64 x) { return get_f32(x & 0xffffe000u); }
inline u64 put_f32(float x) { return bits<u32>(x); }
inline u64 put_f64(double x) { return bits<u64>(x); }
inline u64 put_f16(double x) { return bits<u16>(_Float16(x)); }
inline u64 put_bf16(float x) {
  u32 b = bits<u32>(x);
  return x != x ? 0x7fff : (b + 0x7fff + (b >> 16 & 1)) >> 16;
}
inline u64 put_tf32(float x) { return (bits<u32>(x) + 0x1000) & 0xffffe000u; }

// NaN becomes zero, or just the top bit when either type has 64 bits.
template <class T, class F> inline T saturate(F value) {
  using L = std::numeric_limits<T>;
  const double x = value;
  const T nan = sizeof(T) == 8 || sizeof(F) == 8 ? T(1ull << (8 * sizeof(T) - 1)) : 0;
  return x != x ? nan : x <= double(L::min()) ? L::min() : x >= double(L::max()) ? L::max() : T(x);
}

// Rounds an exact value to F in a directed mode: 'z' to zero, 'm' down, 'p' up.
template <class F> inline F directed(long double exact, char mode) {
  F x = F(exact);
  bool down = mode == 'm' || (mode == 'z' && exact > 0);
  if (down ? x > exact : x < exact) x = std::nextafter(x, F(down ? -INFINITY : INFINITY));
  return x;
}

// The hardware's fast division is a rounded reciprocal times the numerator, not IEEE division.
inline float fast_divide(float a, float b) {
  float scale = std::fabs(b) > 0x1p126f ? 0.25f : std::fabs(b) < 0x1p-126f ? 0x1p24f : 1.f;
  return (a * scale) * (1.f / (b * scale));
}

// Writes x as quadrant * pi / 2 + result, for the float64 sine or cosine of a huge angle.
inline double reduce_angle(long double x, s32* quadrant) {
  long double s = sinl(x), c = cosl(x);
  bool odd = fabsl(s) > fabsl(c);
  *quadrant = odd ? (s > 0 ? 1 : 3) : (c > 0 ? 0 : 2);
  return atanl(odd ? -c / s : s / c);
}

template <class T> inline T bit_field(T a, u32 at, u32 length) {
  constexpr u32 n = 8 * sizeof(T);
  at &= 255; length &= 255;
  if (!length) return 0;
  if (at >= n) return a < 0 ? -1 : 0;
  length = std::min(length, n - at);
  return T(u64(a) << (n - at - length)) >> (n - length);
}

inline u64 bit_insert(u64 a, u64 b, u32 at, u32 length) {
  if (at > 63) return b;
  u64 field = (length > 63 ? ~0ull : (1ull << length) - 1) << at;
  return (b & ~field) | (a << at & field);
}

inline u32 permute(u32 a, u32 b, u32 selector) {
  u64 pool = u64(b) << 32 | a;
  u32 out = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    u8 byte = pool >> 8 * (selector & 7);
    out |= u32(selector & 8 ? u8(s8(byte) >> 7) : byte) << 8 * i;
  }
  return out;
}

inline u32 lookup3(u32 a, u32 b, u32 c, u32 table) {
  u32 out = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) out |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return out;
}

inline u64 reverse_bits(u64 a, int n) {
  u64 out = 0;
  for (int i = 0; i < n; i++) out |= (a >> i & 1) << (n - 1 - i);
  return out;
}
