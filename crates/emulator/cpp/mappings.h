// Memory that is mapped into reserved addresses block by block, as cuMemCreate and cuMemMap do it.
#pragma once

#include <cstddef>
#include <map>
#include <memory>

namespace emulator {

using Address = unsigned long long;
class GuardedMemory;

class Mappings {
public:
    using Handle = unsigned long long;

    Mappings();
    ~Mappings();

    static size_t granularity();
    // A block counts until it is both released and unmapped.
    size_t used_bytes() const;
    // Whether all of the range is mapped and accessible.
    bool covers(Address address, size_t bytes) const;
    // Gives the address and the bytes of each block that is accessible.
    template <typename Visit>
    void for_each_block(Visit visit) const {
        for (const auto &[address, mapping] : mapped)
            if (mapping.accessible) visit(address, mapping.bytes);
    }

    Address reserve(size_t bytes);
    void unreserve(Address address, size_t bytes);
    Handle create(size_t bytes, size_t free_bytes);
    void release(Handle handle);
    // A block is mapped whole, and only once.
    void map(Address address, size_t bytes, Handle handle);
    void allow_access(Address address, size_t bytes);
    void unmap(Address address, size_t bytes);

private:
    struct Reservation {
        size_t bytes;
        std::unique_ptr<GuardedMemory> pages;
    };
    struct Mapping {
        size_t bytes;
        Handle handle;
        bool accessible;
    };

    Mapping &whole_mapping(Address address, size_t bytes);

    std::map<Address, Reservation> reservations;
    std::map<Address, Mapping> mapped;
    // The sizes of the blocks that have not been released.
    std::map<Handle, size_t> blocks;
    Handle last_handle = 0;
};

}  // namespace emulator
