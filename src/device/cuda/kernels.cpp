#include "device/cuda/kernels.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/units.hpp"
#include "device/cuda/kernel_bodies.hpp"
#include "device/cuda/runtime.hpp"

namespace repliq::detail {
namespace {

constexpr std::size_t digest_piece_bytes = 128 * kib;

std::size_t blocks_for(std::size_t items) {
  constexpr std::size_t most_blocks = 8192;
  return std::min(ceil_div(items, threads_per_block), most_blocks);
}

void launch_strided(StridedArgs::Action action, const std::byte* packed, const std::byte* strided,
                    const ByteLayout& layout, std::size_t bytes, std::uint64_t pattern,
                    cudaStream_t stream) {
  std::uint64_t offsets = sizeof(WordPair) | layout.run_bytes |
                          reinterpret_cast<std::uintptr_t>(packed) |
                          reinterpret_cast<std::uintptr_t>(strided);
  for (const ByteLayout::Axis& axis : layout.axes) offsets |= axis.stride;
  const std::int64_t unit_bytes = std::int64_t{1} << std::countr_zero(offsets);

  StridedArgs args{};
  args.pattern = {pattern, pattern};
  args.action = action;
  args.packed = const_cast<std::byte*>(packed);
  args.strided = const_cast<std::byte*>(strided);
  args.units = static_cast<std::int64_t>(bytes) / unit_bytes;
  args.unit_bytes = unit_bytes;
  const auto add_axis = [&](std::int64_t count, std::int64_t stride) {
    args.counts[args.axes] = count;
    args.strides[args.axes++] = stride;
  };
  add_axis(static_cast<std::int64_t>(layout.run_bytes) / unit_bytes, unit_bytes);
  for (const ByteLayout::Axis& axis : layout.axes) add_axis(axis.count, axis.stride);
  launch_kernel(strided_entry(), blocks_for(args.units), &args, stream);
}

}  // namespace

void launch_kernel(const void* kernel, std::size_t blocks, void* argument, cudaStream_t stream) {
  check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(threads_per_block),
                         &argument, 0, stream),
        "cudaLaunchKernel");
}

void load_kernels() {
  for (const void* kernel : {strided_entry(), convert_entry(), combine_entry(), bucket_entry(),
                             digest_entry(), encode_entry(), join_entry(), decode_entry()}) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading repliq's kernels");
  }
}

void gather_on_gpu(Bytes target, const std::byte* source, const ByteLayout& layout,
                   cudaStream_t stream) {
  launch_strided(StridedArgs::Action::gather, target.data(), source, layout, target.size(), 0,
                 stream);
}

void scatter_on_gpu(std::byte* target, const ByteLayout& layout, ConstBytes source,
                    cudaStream_t stream) {
  launch_strided(StridedArgs::Action::scatter, source.data(), target, layout, source.size(), 0,
                 stream);
}

void fill_on_gpu(std::byte* target, const ByteLayout& layout, std::size_t bytes,
                 std::uint64_t pattern, cudaStream_t stream) {
  if (layout.axes.empty() && pattern == 0) {
    return check(cudaMemsetAsync(target, 0, bytes, stream), "cudaMemsetAsync");
  }
  launch_strided(StridedArgs::Action::fill, nullptr, target, layout, bytes, pattern, stream);
}

void convert_on_gpu(Conversion conversion, cudaStream_t stream) {
  launch_kernel(convert_entry(), blocks_for(ceil_div(conversion.count, 4)), &conversion, stream);
}

void combine_on_gpu(const Combination& job, cudaStream_t stream) {
  CombineArgs args{
      job.source_dtype, job.bound, job.source_count, job.count, job.targets[0], {}, {}};
  std::copy_n(job.sources, job.source_count, args.sources);
  std::copy_n(job.weights, job.source_count, args.weights);
  launch_kernel(combine_entry(), blocks_for(ceil_div(job.count, 4)), &args, stream);
}

void copy_bucket_on_gpu(BucketCopy job, cudaStream_t stream) {
  // 128 blocks keep 512 KiB in flight, which is several times what PCIe 5 needs. More would only
  // keep other streams' kernels waiting.
  const std::size_t most_blocks = job.crosses_to_host ? 128 : 65536;
  launch_kernel(bucket_entry(), std::min(job.tile_count, most_blocks), &job, stream);
}

std::size_t gpu_digest_scratch_bytes(std::size_t bytes, std::size_t runs) {
  return (bytes / digest_piece_bytes + runs) * (sizeof(DigestPiece) + sizeof(std::uint64_t));
}

DigestReader digest_on_gpu(std::span<const ConstBytes> runs, Bytes scratch, Bytes pinned_scratch,
                           cudaStream_t stream) {
  std::vector<std::size_t> counts;
  for (const ConstBytes run : runs) counts.push_back(ceil_div(run.size(), digest_piece_bytes));
  const std::size_t pieces = std::reduce(counts.begin(), counts.end());
  if (pieces == 0) return [size = runs.size()] { return std::vector<std::uint64_t>(size); };

  // Both scratch areas hold the table of pieces, then their sums.
  auto* piece = reinterpret_cast<DigestPiece*>(pinned_scratch.data());
  for (const ConstBytes run : runs) {
    for (std::size_t at = 0; at < run.size(); at += digest_piece_bytes) {
      *piece++ = {run.data() + at, std::min(digest_piece_bytes, run.size() - at), at / 8};
    }
  }
  const std::size_t table_bytes = pieces * sizeof(DigestPiece);
  DigestArgs args{reinterpret_cast<const DigestPiece*>(scratch.data()),
                  reinterpret_cast<std::uint64_t*>(scratch.data() + table_bytes)};
  auto* sum = reinterpret_cast<std::uint64_t*>(pinned_scratch.data() + table_bytes);

  check(cudaMemcpyAsync(scratch.data(), pinned_scratch.data(), table_bytes, cudaMemcpyHostToDevice,
                        stream),
        "cudaMemcpyAsync");
  launch_kernel(digest_entry(), pieces, &args, stream);
  check(cudaMemcpyAsync(sum, args.sums, pieces * sizeof *sum, cudaMemcpyDeviceToHost, stream),
        "cudaMemcpyAsync");

  return [counts = std::move(counts), sum] {
    std::vector<std::uint64_t> digests;
    digests.reserve(counts.size());
    for (const std::uint64_t* next = sum; const std::size_t count : counts) {
      digests.push_back(std::reduce(next, next + count));
      next += count;
    }
    return digests;
  };
}

}  // namespace repliq::detail
