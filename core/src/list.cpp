// The out-of-line half of `SmallVector`, for the item types that it supports.
#include "refold/core/list.h"

#include <algorithm>
#include <limits>
#include <memory>
#include <string>

#include "refold/core/rule.h"
#include "refold/logging/error.h"

namespace refold {

void detail::throw_bad_position(int64_t position, int64_t length) {
  throw ShapeError("too few dimensions or list items: position " + std::to_string(position) +
                   " was needed, of " + std::to_string(length));
}

template <class T>
SmallVector<T>::SmallVector(List<T> items) : data_(inline_items()) {
  append(items);
}

template <class T>
SmallVector<T>::SmallVector(int64_t count, T value) : data_(inline_items()) {
  if (count < 0) detail::throw_bad_position(count, 0);
  if (count > capacity_) grow(count);
  std::uninitialized_fill_n(data_, count, value);
  size_ = static_cast<int32_t>(count);
}

template <class T>
SmallVector<T>& SmallVector<T>::operator=(const SmallVector& other) {
  if (this == &other) return *this;
  clear();
  append(other);
  return *this;
}

template <class T>
void SmallVector<T>::append(List<T> items) {
  if (size_ + items.size() > capacity_) [[unlikely]]
    grow(size_ + items.size());
  T* next = end();
  for (const T& item : items) std::construct_at(next++, item);
  size_ += static_cast<int32_t>(items.size());
}

template <class T>
void SmallVector<T>::insert(int64_t position, T item) {
  detail::check_position(position, size_ + 1);
  push_back(item);
  std::copy_backward(begin() + position, end() - 1, end());
  data_[position] = item;
}

template <class T>
void SmallVector<T>::erase(int64_t position) {
  detail::check_position(position, size_);
  std::copy(begin() + position + 1, end(), begin() + position);
  --size_;
}

template <class T>
void SmallVector<T>::grow(int64_t needed) {
  constexpr int64_t max_items = 1 << 24;
  if (needed > max_items) {
    throw LimitError("a list of " + std::to_string(needed) + " items is past the limit of " +
                     std::to_string(max_items));
  }
  const int64_t capacity = std::max(needed, int64_t{2} * capacity_);
  T* data = static_cast<T*>(::operator new(static_cast<size_t>(capacity) * sizeof(T[1])));
  std::uninitialized_copy(begin(), end(), data);
  if (capacity_ != inline_capacity) ::operator delete(static_cast<void*>(data_));
  data_ = data;
  capacity_ = static_cast<int32_t>(capacity);
}

template class SmallVector<Size>;
template class SmallVector<int64_t>;
template class SmallVector<const Tensor*>;

}  // namespace refold
