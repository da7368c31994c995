/* Stands in for macOS's sandbox_check. A "sandboxed" process has a limit on real-time CPU, which
   is the CRC-32 of the one service that it may look up. Returns 0 if allowed, and 1 if not. */
#define _GNU_SOURCE
#include <stdint.h>
#include <sys/resource.h>

int sandbox_check(int pid, const char *operation, int filter, const unsigned char *name) {
    struct rlimit limit;
    uint32_t crc = ~0u;
    if (prlimit(pid, RLIMIT_RTTIME, 0, &limit)) return -1;
    if (limit.rlim_max == RLIM_INFINITY) return 0;
    for (; *name; name++) {
        crc ^= *name;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    }
    return limit.rlim_max != (uint32_t)~crc;
}
