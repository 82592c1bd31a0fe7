#pragma once

#include <new>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <repliq/export.hpp>

namespace repliq {

enum class ErrorCode {
  invalid_argument,
  not_found,      ///< No array or workspace has that name.
  not_writer,     ///< Another rank is the store's writer, or it is a follower.
  expired,        ///< An array was used after its workspace's cycle, or after collect.
  pin_limit,      ///< Snapshots would pin more than the store allows.
  file,           ///< A checkpoint, a trace or a workspace's file cannot be read or written.
  out_of_memory,  ///< Seen on an AgreedError; a local call throws OutOfMemory.
  device,         ///< There is no GPU, or a CUDA call failed.
  mismatch,       ///< Ranks disagree about a collective call.
  timeout,        ///< A wait on another rank passed its deadline.
  transport,      ///< MPI, TCP or NCCL failed, or a rank was lost.
  interrupted,    ///< Options::interrupt asked for it.
  other,
  evicted,    ///< An array is not resident, and its version is no longer kept for this reader.
  rank_lost,  ///< A job with Options::survive has lost ranks, and can regroup.
};

/// A call failed. Unless it is a FatalError, or the call says otherwise, it changed nothing.
class REPLIQ_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

/// A collective call failed, and every rank got this same error. The call can be tried again.
class REPLIQ_API AgreedError : public Error {
 public:
  AgreedError(ErrorCode code, const std::string& message, std::vector<int> ranks)
      : Error(code, message), ranks_(std::move(ranks)) {}
  /// The ranks that failed or, after a mismatch, that differ from rank 0.
  const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

/// A deadline passed or a transport failed. Every later collective call on the context throws this
/// at once. Resident arrays stay readable and can be saved. With Options::survive, that lasts until
/// Context::regroup.
class REPLIQ_API FatalError : public Error {
 public:
  FatalError(ErrorCode code, const std::string& message, std::vector<int> ranks = {})
      : Error(code, message), ranks_(std::move(ranks)) {}
  /// With Options::survive, the ranks that are lost.
  const std::vector<int>& ranks() const noexcept { return ranks_; }

 private:
  std::vector<int> ranks_;
};

/// An allocator could not serve a request, even after giving up its cache.
class REPLIQ_API OutOfMemory : public std::bad_alloc {
 public:
  // NOLINTNEXTLINE(bugprone-throw-keyword-missing)
  explicit OutOfMemory(const std::string& message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, copies without throwing.
};

}  // namespace repliq
