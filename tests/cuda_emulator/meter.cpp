// Counts the sectors of device memory that a launch reads and those that it writes, each once: the
// traffic of a GPU whose caches hold everything during a launch, and nothing from one to the next.
// g++'s -fsanitize=thread calls a hook for each access, and these are the hooks.

namespace {

const int SECTOR = 32;
enum Access { READ = 1, WRITTEN = 2 };

struct Metered { Word start, bytes; std::vector<char> seen; };
std::vector<Metered> metered;

void note(const void* address, Word bytes, Access access) {
  for (Metered& each : metered) {
    const Word at = Word(address) - each.start;
    if (at >= each.bytes) continue;
    for (Word sector = at / SECTOR; sector * SECTOR < std::min(at + bytes, each.bytes); ++sector) {
      tallies[BYTES_MOVED] += each.seen[sector] & access ? 0 : SECTOR;
      each.seen[sector] |= access;
    }
    return;
  }
}

}  // namespace

extern "C" {

// `ranges` has the address and the size of each allocation.
void meter(const Word* ranges, int count) {
  metered.clear();
  for (const Word* at = ranges; at < ranges + 2 * count; at += 2)
    metered.push_back({at[0], at[1], std::vector<char>(at[1] / SECTOR + 1)});
}

#define HOOKS(bytes) \
  void __tsan_read##bytes(void* at) { note(at, bytes, READ); } \
  void __tsan_write##bytes(void* at) { note(at, bytes, WRITTEN); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, Word bytes) { note(at, bytes, READ); }
void __tsan_write_range(void* at, Word bytes) { note(at, bytes, WRITTEN); }
void __tsan_init() {}

}  // extern "C"
