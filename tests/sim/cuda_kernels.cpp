#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/bucket_copy.hpp"
#include "device/cuda/kernel_bodies.hpp"
#include "sim/runtime_call.hpp"
#include "sim/step_kernels.hpp"

using namespace repliq::detail;
using sim::Machine;
using sim::Stream;
using sim::Use;

namespace {

// Device code cannot run here, so each kernel has a twin that runs its threads' bodies in turn.
using Twin = std::function<bool()>;

std::map<const void*, std::string>& kernel_names() {
  static auto* const names = new std::map<const void*, std::string>;
  return *names;
}

/// Pairs of GPU and kernel.
std::set<std::pair<int, const void*>> loaded_kernels;

std::byte* claim(Machine& machine, Stream& stream, const void* start, std::size_t bytes, Use use) {
  // Unlike a copy, a kernel may run on from registered pages into the next.
  const sim::Region* region = machine.memory.find(start);
  if (region != nullptr && region->kind == sim::Region::Kind::registered) {
    const std::byte* end = region->mappings.begin()->first + region->bytes;
    const auto within = static_cast<std::size_t>(end - static_cast<const std::byte*>(start));
    if (within < bytes) claim(machine, stream, end, std::exchange(bytes, within) - within, use);
  }
  machine.memory.require_reachable(stream.gpu, start, bytes, "a kernel");
  return machine.memory.claim(stream, start, bytes, use, "a kernel");
}

void require_aligned(Machine& machine, const void* address, std::size_t alignment) {
  if (reinterpret_cast<std::uintptr_t>(address) % alignment != 0) {
    machine.violation("a kernel makes a misaligned access");
  }
}

Twin strided_twin(Machine& machine, Stream& stream, StridedArgs args, std::int64_t threads) {
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (int axis = 0; axis < args.axes; ++axis) {
    (args.strides[axis] < 0 ? lowest : highest) += (args.counts[axis] - 1) * args.strides[axis];
    require_aligned(machine, args.strided + args.strides[axis], args.unit_bytes);
  }
  const bool gathers = args.action == StridedArgs::Action::gather;
  args.strided = claim(machine, stream, args.strided + lowest, highest - lowest + args.unit_bytes,
                       gathers ? Use::read : Use::write) -
                 lowest;
  if (args.action != StridedArgs::Action::fill) {
    require_aligned(machine, args.packed, args.unit_bytes);
    args.packed = claim(machine, stream, args.packed, args.units * args.unit_bytes,
                        gathers ? Use::write : Use::read);
  }
  return [args, threads] {
    for (std::int64_t thread = threads; thread-- > 0;) strided_thread(args, thread, threads);
    return true;
  };
}

Twin convert_twin(Machine& machine, Stream& stream, Conversion args, std::int64_t threads) {
  const auto elements = [&](const std::byte* start, repliq::DType dtype, Use use) {
    std::size_t size = 0;
    with_type(dtype, [&](auto element) { size = sizeof element; });
    require_aligned(machine, start, size);
    return claim(machine, stream, start, args.count * size, use);
  };
  args.source = elements(args.source, args.source_dtype, Use::read);
  args.target = elements(args.target, args.target_dtype, Use::write);
  return [args, threads] {
    for (std::int64_t thread = threads; thread-- > 0;) convert_elements(args, thread, threads);
    return true;
  };
}

Twin combine_twin(Machine& machine, Stream& stream, CombineArgs args, std::int64_t threads) {
  std::size_t size = 0;
  with_type(args.dtype, [&](auto element) { size = sizeof element; });
  for (const std::byte*& source : std::span(args.sources, args.source_count)) {
    require_aligned(machine, source, size);
    source = claim(machine, stream, source, args.count * size, Use::read);
  }
  require_aligned(machine, args.target, size);
  args.target = claim(machine, stream, args.target, args.count * size, Use::write);
  return [args, threads] {
    for (std::int64_t thread = threads; thread-- > 0;) combine_thread(args, thread, threads);
    return true;
  };
}

/// The table says what else the kernel uses, so it must be in pinned memory by the launch.
Twin bucket_twin(Machine& machine, Stream& stream, BucketCopy args) {
  const auto read = [&]<class T>(const T*& start, std::size_t count) {
    if (start == nullptr) return;
    start = reinterpret_cast<const T*>(claim(machine, stream, start, count * sizeof(T), Use::read));
  };
  read(args.tiles, args.tile_count);
  const Use of_arrays = args.to_slot ? Use::read : Use::write;
  std::vector<BucketTile> tiles;
  for (std::size_t index = 0; index < args.tile_count; ++index) {
    BucketTile& tile = tiles.emplace_back(args.tile(index));
    read(tile.axes, tile.axis_count);
    require_aligned(machine, tile.start, tile.unit_bytes);
    require_aligned(machine, args.packed(tile), tile.unit_bytes);
    // Of a strided tile, two elements stand for all. Its bounds would not do, since another stream
    // may be using the bytes between its elements.
    const std::size_t bytes = tile.axis_count == 0 ? tile.bytes : tile.unit_bytes;
    if (bytes < tile.bytes)
      claim(machine, stream, tile.address_of(tile.bytes - bytes), bytes, of_arrays);
    tile.start += claim(machine, stream, tile.address_of(0), bytes, of_arrays) - tile.address_of(0);
    tile.offset = reinterpret_cast<std::uintptr_t>(claim(
        machine, stream, args.packed(tile), tile.bytes, args.to_slot ? Use::write : Use::read));
  }
  args.slot = nullptr;
  return [args, tiles] {
    for (const BucketTile& tile : tiles) {
      for (unsigned thread = threads_per_block; thread-- > 0;)
        bucket_thread(args, tile, thread, threads_per_block);
    }
    return true;
  };
}

template <class T>
void claim_in_place(Machine& machine, Stream& stream, T*& start, std::size_t bytes, Use use) {
  require_aligned(machine, start, sizeof(T) == 1 ? 16 : sizeof(T));
  start = reinterpret_cast<T*>(claim(machine, stream, start, bytes, use));
}

Twin encode_twin(Machine& machine, Stream& stream, EncodeArgs args, std::size_t blocks) {
  claim_in_place(machine, stream, args.job.values, args.job.bytes, Use::read);
  claim_in_place(machine, stream, args.job.base, args.job.bytes, Use::read);
  claim_in_place(machine, stream, args.scratch, EncodeArgs::scratch_bytes(args.job), Use::write);
  claim_in_place(machine, stream, args.digests, 8 * blocks, Use::write);
  return [=] { return sim::run_encode_kernel(args, blocks), true; };
}

Twin join_twin(Machine& machine, Stream& stream, EncodeArgs args, std::size_t blocks) {
  claim_in_place(machine, stream, args.scratch, EncodeArgs::scratch_bytes(args.job), Use::read);
  claim_in_place(machine, stream, args.size, sizeof *args.size, Use::write);
  claim_in_place(machine, stream, args.out, 4 * args.out_words, Use::write);
  return [=] { return sim::run_join_kernel(args, blocks), true; };
}

Twin decode_twin(Machine& machine, Stream& stream, DecodeArgs args, std::size_t blocks) {
  claim_in_place(machine, stream, args.job.base, args.job.bytes, Use::read);
  claim_in_place(machine, stream, args.job.values, args.job.bytes, Use::write);
  claim_in_place(machine, stream, args.delta, 4 * args.delta_words, Use::read);
  claim_in_place(machine, stream, args.starts, 4 * blocks, Use::read);
  claim_in_place(machine, stream, args.digests, 8 * blocks, Use::write);
  return [=] { return sim::run_decode_kernel(args, blocks), true; };
}

Twin digest_twin(Machine& machine, Stream& stream, DigestArgs args, std::size_t blocks) {
  const auto* table = reinterpret_cast<const DigestPiece*>(
      claim(machine, stream, args.pieces, blocks * sizeof(DigestPiece), Use::read));
  // The table says what else is read, so it must have arrived before that can be checked.
  machine.scheduler.wait(sim::Point(machine.scheduler.tail(stream)));
  std::vector<DigestPiece> pieces(table, table + blocks);
  for (DigestPiece& piece : pieces) {
    require_aligned(machine, piece.data, alignof(WordPair));
    piece.data = claim(machine, stream, piece.data, piece.bytes, Use::read);
  }
  auto* sums = reinterpret_cast<std::uint64_t*>(
      claim(machine, stream, args.sums, blocks * sizeof(std::uint64_t), Use::write));
  return [pieces, sums] {
    for (std::size_t block = 0; block < pieces.size(); ++block) {
      sums[block] = 0;
      for (unsigned thread = 0; thread < threads_per_block; ++thread) {
        sums[block] += digest_thread(pieces[block], thread);
      }
    }
    return true;
  };
}

}  // namespace

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* kernel) {
  return sim::runtime_call(__func__, [&](Machine& machine) {
    loaded_kernels.emplace(machine.bind_current_gpu(), kernel);
  });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t /*shared_bytes*/, cudaStream_t handle) {
  return sim::runtime_call(__func__, [&](Machine& machine) {
    Stream& stream = machine.scheduler.stream(handle);
    if (stream.gpu != machine.bind_current_gpu()) {
      machine.refuse(cudaErrorInvalidResourceHandle,
                     "a kernel was launched on another GPU's stream");
    }
    if (grid.x == 0 || block.x != threads_per_block) {
      machine.refuse(cudaErrorInvalidConfiguration, "a kernel was launched with a bad grid");
    }
    if (!loaded_kernels.contains({stream.gpu, kernel})) {
      machine.violation(
          "a kernel was loaded by its first launch, which can wait for the whole GPU");
    }
    const std::string& name = kernel_names().at(kernel);
    Twin twin;
    const std::int64_t threads = std::int64_t{grid.x} * block.x;
    if (name.find("strided_kernel") != std::string::npos) {
      twin = strided_twin(machine, stream, *static_cast<StridedArgs*>(arguments[0]), threads);
    } else if (name.find("convert_kernel") != std::string::npos) {
      twin = convert_twin(machine, stream, *static_cast<Conversion*>(arguments[0]), threads);
    } else if (name.find("combine_kernel") != std::string::npos) {
      twin = combine_twin(machine, stream, *static_cast<CombineArgs*>(arguments[0]), threads);
    } else if (name.find("bucket_kernel") != std::string::npos) {
      twin = bucket_twin(machine, stream, *static_cast<BucketCopy*>(arguments[0]));
    } else if (name.find("encode_kernel") != std::string::npos) {
      twin = encode_twin(machine, stream, *static_cast<EncodeArgs*>(arguments[0]), grid.x);
    } else if (name.find("join_kernel") != std::string::npos) {
      twin = join_twin(machine, stream, *static_cast<EncodeArgs*>(arguments[0]), grid.x);
    } else if (name.find("decode_kernel") != std::string::npos) {
      twin = decode_twin(machine, stream, *static_cast<DecodeArgs*>(arguments[0]), grid.x);
    } else if (name.find("digest_kernel") != std::string::npos) {
      twin = digest_twin(machine, stream, *static_cast<DigestArgs*>(arguments[0]), grid.x);
    } else {
      machine.refuse(cudaErrorInvalidDeviceFunction, name + " has no twin");
    }
    machine.scheduler.enqueue(stream, std::move(twin));
  });
}

// What the code that nvcc generates calls. Launches through <<<>>> are not simulated.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}
void __cudaRegisterFatBinaryEnd(void** /*handle*/) {}
void __cudaUnregisterFatBinary(void** /*handle*/) {}
char __cudaInitModule(void** /*handle*/) { return 1; }
void __cudaRegisterFunction(void** /*handle*/, const char* host_function, char* /*device_function*/,
                            const char* name) {
  kernel_names()[host_function] = name;
}
cudaError_t __cudaPopCallConfiguration() { return cudaErrorNotSupported; }
cudaError_t __cudaGetKernel() { return cudaErrorNotSupported; }
cudaError_t __cudaLaunchKernel() { return cudaErrorNotSupported; }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
