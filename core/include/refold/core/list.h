// The short lists that rules work with. Positions are signed and checked: one that is out of range
// throws `ShapeError`, so a rule that forgets to test a length still refuses its arguments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <new>

namespace refold {

namespace detail {
[[noreturn]] void throw_bad_position(int64_t position, int64_t length);

inline void check_position(int64_t position, int64_t length) {
  if (static_cast<uint64_t>(position) >= static_cast<uint64_t>(length)) [[unlikely]]
    throw_bad_position(position, length);
}
}  // namespace detail

/// A view of items that it does not own. One written in braces lasts for its full expression.
template <class T>
class List {
 public:
  constexpr List() = default;
  constexpr List(const T* data, int64_t size) : data_(data), size_(size) {}
  constexpr List(std::initializer_list<T> items) : List(std::data(items), std::ssize(items)) {}
  template <class Container>
    requires requires(const Container& items, const T* data) { data = items.data(); }
  constexpr List(const Container& items) : List(items.data(), static_cast<int64_t>(items.size())) {}

  const T* data() const { return data_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const T& operator[](int64_t position) const {
    detail::check_position(position, size_);
    return data_[position];
  }
  const T& back() const { return (*this)[size_ - 1]; }

  /// The first or last `count` items, and all but those.
  List first(int64_t count) const {
    detail::check_position(count, size_ + 1);
    return List(data_, count);
  }
  List last(int64_t count) const { return drop_first(size_ - count); }
  List drop_first(int64_t count) const {
    detail::check_position(count, size_ + 1);
    return List(data_ + count, size_ - count);
  }
  List drop_last(int64_t count) const { return first(size_ - count); }

 private:
  const T* data_ = nullptr;
  int64_t size_ = 0;
};

/// Owns its items, and keeps up to eight of them off the heap. `T` is `Size`, `int64_t` or
/// `const Tensor*`. Lists that are passed in must not point into the vector itself.
template <class T>
class SmallVector {
 public:
  SmallVector() : data_(inline_items()) {}
  SmallVector(List<T> items);
  SmallVector(std::initializer_list<T> items) : SmallVector(List<T>(items)) {}
  SmallVector(int64_t count, T value);
  SmallVector(const SmallVector& other) : SmallVector(List<T>(other)) {}
  SmallVector& operator=(const SmallVector& other);
  ~SmallVector() {
    if (capacity_ != inline_capacity) [[unlikely]]
      ::operator delete(static_cast<void*>(data_));
  }

  const T* data() const { return data_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  int64_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](int64_t position) {
    detail::check_position(position, size_);
    return data_[position];
  }
  const T& operator[](int64_t position) const { return List<T>(*this)[position]; }
  T& back() { return (*this)[size_ - 1]; }
  const T& back() const { return (*this)[size_ - 1]; }

  /// As for `List`.
  List<T> first(int64_t count) const { return List<T>(*this).first(count); }
  List<T> last(int64_t count) const { return List<T>(*this).last(count); }
  List<T> drop_first(int64_t count) const { return List<T>(*this).drop_first(count); }
  List<T> drop_last(int64_t count) const { return List<T>(*this).drop_last(count); }

  void push_back(T item) {
    if (size_ == capacity_) [[unlikely]]
      grow(size_ + 1);
    new (static_cast<void*>(data_ + size_++)) T(item);
  }
  void append(List<T> items);
  void insert(int64_t position, T item);
  void erase(int64_t position);
  void clear() { size_ = 0; }

 private:
  static constexpr int32_t inline_capacity = 8;

  T* inline_items() { return reinterpret_cast<T*>(inline_); }
  void grow(int64_t needed);

  T* data_;
  int32_t size_ = 0;
  int32_t capacity_ = inline_capacity;
  alignas(T) std::byte inline_[sizeof(T[inline_capacity])];
};

}  // namespace refold
