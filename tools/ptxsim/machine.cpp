// Runs one launch: blocks one after another, each warp of a block up to its next barrier.
#include <cstdio>
#include <memory>
#include <sys/mman.h>
#include "machine.h"

// These three are mirrored field by field in kernel.py.
struct Buffer { u64 base, size, item; };
struct Counts {
  u64 issue_slots, l1_cycles, l2_sectors, dram_sectors, atomic_sectors, barriers;
  u64 longest_block, all_blocks;
};
struct Launch {
  const Instr* code;
  const u8* params;
  const u64* constants;
  const Buffer* buffers;
  s64 registers, constant_count, buffer_count, shared_size, local_size, threads, row, grid[3];
  s64 races, reverse, budget;
  Counts counts;
  s64 fault_pc, other_pc, fault_buffer;
  char fault[256];
};

namespace {
constexpr u8 SEVERAL = 255;
constexpr s32 L2_LATENCY = 270, BRANCH_LATENCY = 6, BARRIER_LATENCY = 20;
enum Special { THREAD_X, THREAD_Y, LANE, WARP, BLOCK_X, BLOCK_Y, BLOCK_Z };

// An epoch is the stretch of one block between two barriers that order global memory; zero means never.
struct Stamp { u32 epoch, pc : 23, atomic : 1, warp : 8; };
struct Shadow { Stamp written, read; };
struct Sector { u32 block : 30, loaded : 1, stored : 1; };

// Zeroed records that take memory only where they are touched, so a tensor may be huge.
template <class T> std::shared_ptr<T[]> records(u64 count) {
  const u64 bytes = count * sizeof(T);
  void* at = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (at == MAP_FAILED) throw Fault{"ptxsim is out of memory: try PTXSIM_RACES=0"};
  return {(T*)at, [bytes](T* p) { munmap(p, bytes); }};
}
struct Region { Buffer buffer; std::shared_ptr<Shadow[]> shadow; std::shared_ptr<Sector[]> sectors; };

Launch* launch;
std::vector<Region> regions;
Region* recent;
u32 epoch, block_epoch, block;
bool acquired, ordered;

Region& find(u64 at, u32 bytes, bool whole_words) {
  auto holds = [&](const Region& r) {
    u64 low = r.buffer.base, high = low + r.buffer.size;
    if (whole_words) low &= ~3ull, high = (high + 3) & ~3ull;
    return at >= low && at < high && bytes <= high - at;
  };
  if (recent && holds(*recent)) return *recent;
  s64 nearest = INT64_MAX;
  for (Region& r : regions)
    if (holds(r)) return *(recent = &r);
  for (Region& r : regions) {
    s64 off = at - r.buffer.base, gap = off < 0 ? -off : off - r.buffer.size;
    if (gap < nearest) nearest = gap, launch->fault_buffer = &r - regions.data();
  }
  if (launch->fault_buffer < 0) throw Fault{"out of bounds: the launch has no buffers"};
  const Buffer& b = regions[launch->fault_buffer].buffer;
  throw Fault{"out of bounds: element " + std::to_string(s64(at - b.base) / s64(b.item)) + " of " +
              std::to_string(b.size / b.item)};
}

void check_order(const Warp& w, const Region& r, Stamp earlier, const char* what) {
  bool other_block = earlier.epoch && earlier.epoch < block_epoch && !acquired;
  bool other_warp = earlier.epoch == epoch && earlier.warp != w.index;
  if (!other_block && !other_warp) return;
  launch->fault_buffer = &r - regions.data();
  throw Fault{std::string("race: ") + what +
                  (other_block ? " by another program" : " by another warp, with no barrier between"),
              s32(earlier.pc)};
}

void track(Warp& w, Region& r, u64 at, u32 bytes, Access access, const u8* value) {
  const u64 item = r.buffer.item, end = std::min(at + bytes, r.buffer.base + r.buffer.size);
  const Stamp now{epoch, u32(w.pc), access == ATOMIC, w.index};
  for (u64 p = std::max(at, r.buffer.base); p < end; p += item) {
    Shadow& s = r.shadow[(p - r.buffer.base) / item];
    if (access == READ) {
      check_order(w, r, s.written, "read of an element written");
      if (s.read.epoch == epoch) s.read.warp = s.read.warp == w.index ? w.index : SEVERAL;
      else if (!s.read.epoch || s.read.epoch >= block_epoch) s.read = now;
      continue;
    }
    bool unchanged = value && !memcmp((u8*)p, value + (p - at), std::min<u64>(item, end - p));
    if (unchanged && (s.written.epoch || s.read.epoch)) continue;
    if (!(access == ATOMIC && s.written.atomic))
      check_order(w, r, s.written, "write to an element written");
    check_order(w, r, s.read, "write to an element read");
    s.written = now;
  }
}

u32 distinct(u64* keys, u32 n) {
  if (!std::is_sorted(keys, keys + n)) std::sort(keys, keys + n);
  return std::unique(keys, keys + n) - keys;
}

void global(Warp& w, const u64* base, s64 offset, u32 mask, u32 bytes, Access access, u8** out) {
  Counts& c = launch->counts;
  u64 keys[32];
  u32 n = 0;
  ACTIVE(l, mask) {
    u64 at = base[l] + offset;
    Region& r = find(at, bytes, access >= SYNC_READ);
    if (at & (bytes - 1) && !(bytes & (bytes - 1))) throw Fault{"misaligned address"};
    out[l] = (u8*)at;
    keys[n++] = at - r.buffer.base % 128;  // a GPU's allocations start on a cache line
    Sector& s = r.sectors[at / 32 - r.buffer.base / 32];
    if (access == READ || access == SYNC_READ) {
      c.dram_sectors += !s.loaded && !s.stored;
      s.loaded = 1;
      if (s.block != block || access == SYNC_READ) w.extra_latency = L2_LATENCY;
      c.l2_sectors += s.block != block;
      s.block = block;
    } else {
      c.dram_sectors += !s.stored + (access == ATOMIC && !s.stored && !s.loaded);
      s.stored = 1;
    }
    if (r.shadow && (access == READ || access == ATOMIC)) track(w, r, at, bytes, access, nullptr);
  }
  if (!std::is_sorted(keys, keys + n)) std::sort(keys, keys + n);
  u32 lines = 0, sectors = 0, passes = 0, repeat = 0, deepest = 0;
  for (u32 i = 0; i < n; i++) {
    lines += !i || keys[i] / 128 != keys[i - 1] / 128;
    if (!i || keys[i] / 32 != keys[i - 1] / 32) sectors++, deepest = 0;
    repeat = i && keys[i] == keys[i - 1] ? repeat + 1 : 1;
    if (repeat > deepest) deepest++, passes++;  // atomics on one address take turns
  }
  c.l1_cycles += std::max(lines, (n * bytes + 127) / 128);
  if (access == WRITE) c.l2_sectors += sectors;
  if (access == ATOMIC) c.atomic_sectors += passes, w.extra_latency = L2_LATENCY;
}

void store(Warp& w, u8* to, const void* from, u32 bytes) {
  if (launch->races) track(w, find(u64(to), bytes, false), u64(to), bytes, WRITE, (const u8*)from);
  memcpy(to, from, bytes);
}

void scratch(Warp& w, const u64* base, s64 offset, u32 mask, u32 bytes, u8** out) {
  u64 rows[32];
  u32 n = 0, width = std::max(bytes, 4u), depth[32] = {};
  ACTIVE(l, mask) {
    u32 at = base[l] + offset;
    if (at >= w.shared_size || bytes > w.shared_size - at) throw Fault{"shared memory out of bounds"};
    out[l] = w.shared + at;
    rows[n++] = at / width;
  }
  n = distinct(rows, n);
  for (u32 i = 0; i < n; i++) depth[rows[i] & (128 / width - 1)]++;  // bank conflicts
  launch->counts.l1_cycles += *std::max_element(depth, depth + 32);
}

// Instructions between two branches are taken to be scheduled perfectly.
void settle(Warp& w, u32 latency) {
  w.floor = w.horizon = std::max(w.horizon, w.floor + w.slots) + latency;
  w.slots = 0;
}

void account(Warp& w, const Instr& in) {
  u32 start = in.guard < 0 ? w.floor : std::max(w.floor, w.ready[in.guard]);
  for (s32 i = in.outputs; i < in.operands; i++) start = std::max(start, w.ready[in.slot[i]]);
  for (s32 i = 0; i < in.outputs; i++) w.ready[in.slot[i]] = start + in.latency + w.extra_latency;
  if (in.cost) w.horizon = std::max(w.horizon, start);
  w.extra_latency = 0;
  w.slots += in.cost;
  launch->counts.issue_slots += in.cost;
}

// Runs a warp to its next barrier or its end. Divergent lanes rejoin at the post-dominator.
void advance(Warp& w, s64& budget) {
  while (!w.paths.empty()) {
    Warp::Path& path = w.paths.back();
    u32 active = path.mask & w.live, mask = active;
    if (!active || path.pc == path.rejoin) { w.paths.pop_back(); continue; }
    const Instr& in = launch->code[launch->fault_pc = w.pc = path.pc++];
    if (in.guard >= 0) {
      const u64* p = w[in.guard];
      u32 set = 0;
      for (u32 l = 0; l < 32; l++) set |= u32(p[l] & 1) << l;
      mask &= in.negated ? ~set : set;
    }
    if (mask && in.kind == PLAIN) in.run(w, in, mask);
    account(w, in);
    if (in.kind == EXIT) w.live &= ~mask;
    ordered |= in.kind == BARRIER && mask;
    if ((in.kind == BARRIER || in.kind == SHARED_BARRIER) && mask) return settle(w, BARRIER_LATENCY);
    if (in.kind != BRANCH) continue;
    settle(w, BRANCH_LATENCY);
    if (--budget < 0) throw Fault{"endless loop, or a wait for a program that has not run"};
    if (mask == active) path.pc = in.target;
    else if (mask) {
      s32 next = path.pc;
      path.pc = in.rejoin;
      if (path.pc == path.rejoin) w.paths.pop_back();
      w.paths.push_back({in.target, in.rejoin, mask});
      w.paths.push_back({next, in.rejoin, active & ~mask});
    }
  }
  settle(w, 0);
}

void run_block(std::vector<Warp>& warps, s64 id) {
  Counts& c = launch->counts;
  const Counts before = c;
  const s64 *grid = launch->grid, at[3] = {id % grid[0], id / grid[0] % grid[1], id / grid[0] / grid[1]};
  block++, block_epoch = ++epoch, acquired = false;
  memset(warps[0].shared, 0xff, launch->shared_size);
  for (Warp& w : warps) {
    s64 lanes = std::min<s64>(32, launch->threads - 32 * w.index);
    w.live = u32((1ull << lanes) - 1);
    w.paths = {{0, -1, w.live}};
    w.floor = w.horizon = w.slots = 0;
    std::fill(w.ready.begin(), w.ready.end(), 0);
    for (int axis = 0; axis < 3; axis++) std::fill_n(w[BLOCK_X + axis], 32, at[axis]);
  }
  u32 clock = 0;
  s64 budget = launch->budget;
  for (bool waiting = true; waiting; c.barriers += waiting, epoch += ordered) {
    waiting = ordered = false;
    for (size_t i = 0; i < warps.size(); i++) {
      Warp& w = warps[launch->reverse ? warps.size() - 1 - i : i];
      advance(w, budget);
      waiting |= !w.paths.empty();
      clock = std::max(clock, w.floor);
    }
    for (Warp& w : warps) w.floor = w.horizon = clock;
  }
  u64 busy = std::max((c.issue_slots - before.issue_slots) / 4, c.l1_cycles - before.l1_cycles);
  c.longest_block = std::max({c.longest_block, u64(clock), busy});
  c.all_blocks += clock;
}
}  // namespace

extern "C" int run(Launch* request) {
  launch = request;
  recent = nullptr, epoch = block = 0;
  launch->fault_buffer = launch->fault_pc = launch->other_pc = -1;
  std::vector<Warp> warps((launch->threads + 31) / 32);
  std::vector<u64> registers(warps.size() * launch->registers * 32, 0xfffadeadfffadeadull);
  std::vector<u8> shared(launch->shared_size + 1), local(warps.size() * 32 * launch->local_size + 1);
  for (u32 i = 0; i < warps.size(); i++) {
    Warp& w = warps[i];
    w.index = i, w.params = launch->params, w.extra_latency = 0;
    w.registers = &registers[i * launch->registers * 32];
    w.shared = shared.data(), w.shared_size = launch->shared_size;
    w.local = &local[i * 32 * launch->local_size], w.local_size = launch->local_size;
    w.global = global, w.store = store, w.scratch = scratch, w.acquire = [] { acquired = true; };
    w.ready.resize(launch->registers);
    for (u32 l = 0; l < 32; l++) {
      w[THREAD_X][l] = (32 * i + l) % launch->row, w[THREAD_Y][l] = (32 * i + l) / launch->row;
      w[LANE][l] = l, w[WARP][l] = i;
    }
    for (s64 k = 0; k < launch->constant_count; k++)
      std::fill_n(w[launch->constants[2 * k]], 32, launch->constants[2 * k + 1]);
  }
  int failed = 0;
  s64 blocks = launch->grid[0] * launch->grid[1] * launch->grid[2], id = 0;
  try {
    for (s64 i = 0; i < launch->buffer_count; i++) {
      Buffer b = launch->buffers[i];
      auto shadow = launch->races ? records<Shadow>(b.size / b.item + 1) : nullptr;
      regions.push_back({b, shadow, records<Sector>(b.size / 32 + 2)});
    }
    for (s64 i = 0; i < blocks; i++) run_block(warps, id = launch->reverse ? blocks - 1 - i : i);
  } catch (const Fault& fault) {
    snprintf(launch->fault, sizeof launch->fault, "%s (program %ld)", fault.text.c_str(), long(id));
    launch->other_pc = fault.other_pc;
    failed = 1;
  }
  regions.clear();
  return failed;
}
