// Where the rows of one step lie in global memory: at even strides, or in pages.
#pragma once

#include "abi/args.h"
#include "common/basics.h"

namespace far {

// Some rows of K or V in global memory, in 16-byte chunks. In each method `row` and `chunk` are the thread's own, the
// same in every step, and `further` is a constant number of rows.
template <class Offset>
class KeyRows {
 public:
  FAR_DEVICE KeyRows(const char *data, i64 start, i64 stride, int rows, int row_bytes)
      : stride_(static_cast<Offset>(stride)),
        opaque_stride_(stride_),
        rows_(rows),
        last_chunk_(static_cast<u32>(row_bytes) / kChunkBytes - 1),
        last_offset_((rows - 1) * stride_ + last_chunk_ * kChunkBytes) {
    // Or LLVM regroups "scalar base + 32-bit offset", which a load takes as it is, into 64-bit vector arithmetic,
    FAR_OPAQUE("s", start);
    FAR_OPAQUE("s", last_offset_);
    // and keeps a register for every load, where one for all of a thread's rows will do.
    FAR_OPAQUE("s", opaque_stride_);
    first_row_ = data + start;
  }

  // A chunk past the last key or channel maps to some valid chunk, so that no load is conditional: such keys are
  // masked, and such channels meet zeros in Q or are never stored.
  FAR_DEVICE const char *clamped_address(u32 row, u32 chunk, u32 further) const {
    return first_row_ + clamped_offset(row, chunk, further);
  }
  FAR_DEVICE Offset clamped_offset(u32 row, u32 chunk, u32 further) const {
    const Offset own = row * stride_ + smaller(chunk, last_chunk_) * kChunkBytes;
    return smaller<Offset>(own + further * opaque_stride_, last_offset_);
  }

  FAR_DEVICE const char *first_row() const { return first_row_; }
  FAR_DEVICE Offset last_offset() const { return last_offset_; }

  // For copies that can be switched off.
  FAR_DEVICE bool has(u32 row, u32 chunk) const { return row < rows_ && chunk <= last_chunk_; }
  FAR_DEVICE const char *address(u32 row, u32 chunk, u32 further) const {
    return first_row_ + (row * stride_ + chunk * kChunkBytes) + static_cast<u64>(further) * opaque_stride_;
  }

 private:
  const char *first_row_;
  Offset stride_, opaque_stride_;
  u32 rows_, last_chunk_;
  Offset last_offset_;
};

// One sequence's row of the block table.
class Pages {
 public:
  FAR_DEVICE Pages(const far_kernel_sequences &sequences, int entry)
      : table_(sequences.block_table + static_cast<i64>(entry) * sequences.block_table_stride),
        page_blocks_(sequences.page_blocks),
        multiplier_(sequences.page_multiplier),
        shift_(sequences.page_shift),
        last_page_(sequences.cache_entries - 1) {}

  // Where a block of FAR_BLOCK keys starts, which no page's end divides. The table may hold anything.
  FAR_DEVICE u32 page(u32 block) const { return smaller(listed_page(block), last_page_); }
  FAR_DEVICE u32 first_token(u32 block) const { return (block - column(block) * page_blocks_) * FAR_BLOCK; }
  FAR_DEVICE i64 block_offset(u32 block, i64 page_stride, i64 token_stride) const {
    return page(block) * page_stride + first_token(block) * token_stride;
  }

  FAR_DEVICE const int *entry(u32 block) const { return table_ + column(block); }
  FAR_DEVICE u32 column(u32 block) const { return static_cast<u32>(static_cast<u64>(block) * multiplier_ >> shift_); }
  FAR_DEVICE bool is_valid(u32 block) const { return is_valid_column(column(block)); }
  FAR_DEVICE bool is_valid_column(u32 column) const {
    return static_cast<u32>(load_constant(table_ + column)) <= last_page_;
  }

 private:
  FAR_DEVICE u32 listed_page(u32 block) const { return load_constant(entry(block)); }

  const int *table_;
  u32 page_blocks_, multiplier_, shift_, last_page_;
};

// KeyRows in a paged cache. If steps are kAligned to blocks, the rows of a block share one look at the table.
template <bool kAligned>
class PagedKeyRows {
 public:
  FAR_DEVICE PagedKeyRows(const far_kernel_tensor &tensor, i64 start, Pages pages, u32 key, u32 rows, u32 row_bytes)
      : data_(tensor.data + start),
        page_stride_(tensor.batch_stride),
        stride_(tensor.token_stride),
        pages_(pages),
        first_block_(key / FAR_BLOCK),
        skipped_(kAligned ? 0 : key % FAR_BLOCK),
        last_key_(key + rows - 1),
        rows_(rows),
        last_chunk_(row_bytes / kChunkBytes - 1) {}

  FAR_DEVICE const char *clamped_address(u32 row, u32 chunk, u32 further) const {
    const u32 block = block_of(row, further);
    return at(block, smaller(token_of(row, further), last_key_ - block * FAR_BLOCK), smaller(chunk, last_chunk_));
  }

  FAR_DEVICE bool has(u32 row, u32 chunk) const { return row < rows_ && chunk <= last_chunk_; }
  FAR_DEVICE const char *address(u32 row, u32 chunk, u32 further) const {
    return at(block_of(row, further), token_of(row, further), chunk);
  }

 private:
  FAR_DEVICE u32 token_of(u32 row, u32 further) const { return (skipped_ + row + further % FAR_BLOCK) % FAR_BLOCK; }
  FAR_DEVICE u32 block_of(u32 row, u32 further) const {
    const u32 blocks = further / FAR_BLOCK + (skipped_ + row + further % FAR_BLOCK) / FAR_BLOCK;
    return smaller(first_block_ + blocks, last_key_ / FAR_BLOCK);
  }
  FAR_DEVICE const char *at(u32 block, u32 token, u32 chunk) const {
    return data_ + pages_.block_offset(block, page_stride_, stride_) + (token * stride_ + chunk * kChunkBytes);
  }

  const char *data_;
  i64 page_stride_, stride_;
  Pages pages_;
  u32 first_block_, skipped_, last_key_, rows_, last_chunk_;
};

}  // namespace far
