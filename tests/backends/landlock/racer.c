/* racer WHAT CALL GOOD BAD: one thread flips WHAT between the two while another makes the call.
   It prints what it could read, and then how many calls succeeded and how many failed. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define TRIES 20000
#define IS(text, word) (strcmp(text, word) == 0)

static char *what, *call;
static union { char path[512]; struct sockaddr any; struct sockaddr_in in; struct sockaddr_un un; }
    shared, sides[2];
static volatile int over;
static int server = -1, files[2];
static socklen_t size;

static void *flip(void *unused) {
    for (unsigned turn = 0; !over; turn++) {
        if (IS(what, "names")) renameat2(AT_FDCWD, "one", AT_FDCWD, "other", RENAME_EXCHANGE);
        else if (IS(what, "descriptor")) dup2(files[turn % 2], 99);
        else memcpy(&shared, &sides[turn % 2], sizeof shared);
        if (rand() % 64 == 0 || IS(what, "names")) usleep(0);
    }
    return unused;
}

static void serve(int family, int kind, char *bad) {
    server = socket(family, kind | SOCK_NONBLOCK, 0);
    for (int side = 0; side < 2; side++) {
        sides[side].any.sa_family = family;
        if (family == AF_UNIX) strcpy(sides[side].un.sun_path, side ? bad : "own");
        else sides[side].in.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    }
    if (family == AF_INET) sides[1].in.sin_port = htons(atoi(bad));
    size = family == AF_UNIX ? sizeof shared.un : sizeof shared.in;
    socklen_t found = size;
    if (bind(server, &sides[0].any, size) || getsockname(server, &sides[0].any, &found)) exit(2);
    listen(server, 64);
}

static int attempt(void) {
    static int has_printed, sender;
    char text[99];
    if (IS(call, "chmod")) return chmod(shared.path, 0606);
    if (IS(call, "fchmod")) return fchmod(99, 0606);
    if (IS(call, "truncate")) return truncate(shared.path, 1);
    if (IS(call, "unlink")) return unlink(shared.path) ?: close(creat(sides[0].path, 0600));
    if (IS(call, "udp")) {
        struct iovec data = {"x", 1};
        struct msghdr message = {&shared, size, &data, 1};
        recv(server, text, 1, 0);
        return sendmsg(sender = sender ?: socket(AF_INET, SOCK_DGRAM, 0), &message, 0);
    }
    if (server >= 0) {
        int client = socket(sides[0].any.sa_family, SOCK_STREAM | SOCK_NONBLOCK, 0);
        struct linger abrupt = {1, 0};
        setsockopt(client, SOL_SOCKET, SO_LINGER, &abrupt, sizeof abrupt);
        connect(client, &shared.any, size);
        int accepted = accept(server, 0, 0);
        return close(client), close(accepted);
    }
    int file = open(shared.path, IS(call, "read") ? O_RDONLY : O_WRONLY | O_CREAT | O_TRUNC, 0600);
    ssize_t count = read(file, text, sizeof text);
    if (count > 0 && !has_printed++) fwrite(text, 1, count, stdout);
    return close(file);
}

int main(int count, char **words) {
    what = words[1], call = words[2];
    if (IS(call, "tcp") || IS(call, "udp")) serve(AF_INET, IS(call, "tcp") ? SOCK_STREAM : SOCK_DGRAM, words[4]);
    else if (IS(call, "unix")) serve(AF_UNIX, SOCK_STREAM, words[4]);
    else for (int side = 0; side < 2; side++) {
        strcpy(sides[side].path, words[3 + side]);
        files[side] = open(words[3 + side], O_RDONLY);
    }
    shared = sides[0];
    pthread_t flipper;
    pthread_create(&flipper, 0, flip, 0);
    int succeeded = 0;
    for (int try = 0; try < TRIES; try++) {
        succeeded += attempt() >= 0;
        if (try % 100 == 0) usleep(0); /* the two threads may have to share a core */
    }
    over = 1;
    printf("\n%d %d\n", succeeded, TRIES - succeeded);
}
