// Walks a table on the CPU's threads. rows.py lays out a row.

// Sums in two levels of blocks. Inductor's own helper allocates three times for each sum.
template <typename T, uint64_t kBlock> struct BlockSum {
    T block{0}, total{0};
    uint64_t count{0};
    BlockSum(uint64_t) {}
};
template <typename T, uint64_t kBlock> inline T cascade_sum_combine(T x, BlockSum<T, kBlock>* s) {
    s->block = s->block + x;
    if (C10_UNLIKELY(++s->count == kBlock)) {
        s->total = s->total + s->block, s->block = T(0), s->count = 0;
    }
    return s->block;
}
template <typename T, uint64_t kBlock>
inline T cascade_sum_combine(T x, int64_t lanes, BlockSum<T, kBlock>* s) {
    return cascade_sum_combine(T::set(T(0), x, lanes), s);
}
template <typename T, uint64_t kBlock> inline T cascade_sum_final(BlockSum<T, kBlock>* s) {
    return s->total + s->block;
}

// Torch's own fold of a vector of integers stalls on memory at each lane.
template <typename Op, typename Vector> inline int32_t fold_integers(Op op, Vector all) {
    using One = at::vec::Vectorized<int32_t>;
    alignas(64) int32_t lanes[Vector::size()];
    all.store(lanes);
    One result = One::loadu(lanes), next;
    for (int at = One::size(); at < Vector::size(); at += One::size())
        result = op(result, next = One::loadu(lanes + at));
    result.store(lanes);
    for (int at = 1; at < One::size(); at++) result = op(result, next = One(lanes[at]));
    result.store(lanes);
    return lanes[0];
}

template <typename Work> inline const char* reporting_errors(Work work) {
    static thread_local std::string message;
    try {
        work();
        return nullptr;
    } catch (const std::exception& error) {
        return (message = error.what()).c_str();
    }
}

struct Table {
    const int64_t *rows, *addresses;
    int64_t count, width, scratch_bytes;
};

// Each row writes its own results, so none depends on which thread took it.
template <typename Row>
inline const char* walk(const Table* table, int threads, char* scratch, Row one_row) {
    std::atomic<int64_t> next{0};
    std::atomic<const char*> error{nullptr};
#pragma omp parallel num_threads(threads) if (threads > 1)
    {
        char* mine = scratch + omp_get_thread_num() * table->scratch_bytes;
        const char* fault = reporting_errors([&] {
            for (int64_t at; (at = next++) < table->count;) {
                const int64_t* row = table->rows + at * table->width;
                if (table->addresses[row[0]]) one_row(row, table->addresses, mine);
            }
        });
        if (fault) error = fault;
    }
    return error;
}
