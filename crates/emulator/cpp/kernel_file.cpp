#include "kernel_file.h"

#include <dirent.h>
#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <map>
#include <memory>

#include "error.h"

namespace emulator {
namespace {

struct Catalogue {
    std::map<std::string, KernelFile> files;
    std::map<std::pair<const KernelFile *, std::string>, Function> functions;
};

size_t thread_local_bytes(const std::string &path) {
    struct Search {
        const std::string &path;
        size_t bytes;
    } search{path, 0};
    const auto visit = [](dl_phdr_info *library, size_t, void *data) {
        Search &search = *static_cast<Search *>(data);
        if (search.path != library->dlpi_name) return 0;
        for (unsigned i = 0; i < library->dlpi_phnum; i++)
            if (library->dlpi_phdr[i].p_type == PT_TLS) search.bytes = library->dlpi_phdr[i].p_memsz;
        return 1;
    };
    dl_iterate_phdr(visit, &search);
    return search.bytes;
}

Catalogue *read_catalogue() {
    Dl_info self;
    require(dladdr((void *)read_catalogue, &self), INVALID_IMAGE, "cannot find the emulator's own folder");
    const std::string own_path = self.dli_fname, folder = own_path.substr(0, own_path.rfind('/') + 1) + "modules/";
    const std::unique_ptr<DIR, int (*)(DIR *)> listing(opendir(folder.c_str()), closedir);
    if (!listing) throw Error{INVALID_IMAGE, "cannot read " + folder};

    auto catalogue = std::make_unique<Catalogue>();
    while (const dirent *entry = readdir(listing.get())) {
        const std::string name = entry->d_name, path = folder + name;
        if (name.size() <= 3 || name.substr(name.size() - 3) != ".so") continue;
        void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
        const auto *module = static_cast<const Module *>(library ? dlsym(library, "cuesta_module") : nullptr);
        if (!module) throw Error{INVALID_IMAGE, dlerror()};
        KernelFile &file = catalogue->files[name.substr(0, name.size() - 3)];
        file = {library, module, thread_local_bytes(path)};
        for (const Kernel *kernel = module->kernels; kernel; kernel = kernel->next)
            catalogue->functions[{&file, kernel->name}] = {&file, kernel};
    }
    return catalogue.release();
}

const Catalogue &catalogue() {
    // Never freed, as streams may still run while the process exits.
    static const Catalogue *const only = read_catalogue();
    return *only;
}

}  // namespace

void KernelFile::poison_shared() const {
    // The storage exists only once this thread has touched it.
    *module->current() = nullptr;
    void *storage = nullptr;
    if (dlinfo(library, RTLD_DI_TLS_DATA, &storage) == 0 && storage) memset(storage, 0xff, thread_local_bytes);
    *module->current() = nullptr;
}

void load_kernel_files() { catalogue(); }

const KernelFile &find_kernel_file(const std::string &name) {
    const auto found = catalogue().files.find(name);
    if (found == catalogue().files.end()) throw Error{INVALID_IMAGE, "there is no kernel file " + name};
    return found->second;
}

const Function &find_function(const KernelFile &file, const std::string &name) {
    const auto found = catalogue().functions.find({&file, name});
    require(found != catalogue().functions.end(), NOT_FOUND, "");
    return found->second;
}

}  // namespace emulator
