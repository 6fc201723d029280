// A qemu plugin that adds every guest instruction to one counter, in the file that its argument names.
// All processes share the counter, so a keeper's work counts with its agent's.

#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Debian does not package qemu-plugin.h.
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*translated)(uint64_t, void *));
void qemu_plugin_register_vcpu_tb_exec_cb(void *block, void (*ran)(unsigned, void *), int flags, void *data);
size_t qemu_plugin_tb_n_insns(const void *block);

int qemu_plugin_version = 1;
static uint64_t *counter;

static void ran(unsigned cpu, void *length) { __atomic_fetch_add(counter, (uintptr_t)length, __ATOMIC_RELAXED); }

static void translated(uint64_t id, void *block) {
    qemu_plugin_register_vcpu_tb_exec_cb(block, ran, 0, (void *)qemu_plugin_tb_n_insns(block));
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
    int file = argc == 1 ? open(argv[0] + strlen("counter="), O_RDWR) : -1;
    counter = mmap(0, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    qemu_plugin_register_vcpu_tb_trans_cb(id, translated);
    return counter == MAP_FAILED;
}
