// Checks libcairn through its header. Usage: checks NAME..., with CAIRN_CONFIG set, and $CAIRN as
// the command. mod.rs creates the volumes.

#include <cairn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB (1u << 20)
// Two stripes and a part, so that requests cross segments.
#define SPAN (5 * MIB)
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CHECK(holds) check(holds, #holds, __LINE__)
#define OK(call) CHECK((call) == 0)
#define FAILS(call, code, words) CHECK((call) == -(code) && strstr(cairn_error(), words))

static cairn_cluster *cluster;

static void check(int holds, const char *text, int line) {
    if (!holds) {
        fprintf(stderr, "line %d: %s\nthe latest error: %s\n", line, text, cairn_error());
        exit(1);
    }
}

static cairn_volume *open_volume(const char *name, unsigned flags) {
    cairn_volume *volume;
    OK(cairn_volume_open(cluster, name, flags, &volume));
    return volume;
}

static cairn_queue *create_queue(unsigned depth, unsigned flags) {
    cairn_queue *queue;
    OK(cairn_queue_create(cluster, depth, flags, &queue));
    return queue;
}

static cairn_completion next_completion(cairn_queue *queue) {
    cairn_completion done;
    CHECK(cairn_queue_wait(queue, &done, 1, 1, -1) == 1);
    return done;
}

static void succeed(cairn_queue *queue, unsigned count) {
    while (count--) {
        cairn_completion done = next_completion(queue);
        check(!done.result && !done.message, done.message ? done.message : "a result", __LINE__);
    }
}

static void expect_bytes(cairn_queue *queue, cairn_volume *volume, uint64_t offset,
                         const void *expected, size_t length) {
    char *found = malloc(length);
    CHECK(found != NULL);
    memset(found, 0xee, length);
    OK(cairn_read(queue, volume, offset, found, length, NULL));
    succeed(queue, 1);
    CHECK(!memcmp(found, expected, length));
    free(found);
}

// Splits a buffer at random, with an empty part.
static void split(struct iovec parts[3], char *buffer, size_t length) {
    size_t first = (size_t)rand() % length;
    parts[0] = (struct iovec){buffer, first};
    parts[1] = (struct iovec){NULL, 0};
    parts[2] = (struct iovec){buffer + first, length - first};
}

// Batches of unaligned changes that overlap, on two volumes of one queue, against a model.
static void data(void) {
    static char models[2][SPAN], buffer[SPAN];
    cairn_volume *volumes[] = {open_volume("a", CAIRN_VOLUME_WRITE),
                               open_volume("b", CAIRN_VOLUME_WRITE)};
    cairn_queue *queue = create_queue(16, CAIRN_QUEUE_SPIN);
    struct iovec parts[3];
    srand(1);
    for (int nth = 0; nth < 2; nth++)
        OK(cairn_write_zeroes(queue, volumes[nth], 0, cairn_volume_size(volumes[nth]), NULL));
    succeed(queue, 2);
    memset(models, 0, sizeof models);
    for (int batch = 0; batch < 6; batch++) {
        for (uintptr_t nth = 0; nth < 16; nth++) {
            size_t length = 1 + (size_t)rand() % (nth % 4 ? 9000 : 3 * MIB / 2);
            size_t offset = (size_t)rand() % (SPAN - length);
            int which = rand() % 2, kind = rand() % 7;
            cairn_volume *volume = volumes[which];
            void *context = (void *)nth;
            for (size_t at = 0; at < length; at++)
                buffer[at] = kind < 2 ? 0 : (char)(at % 251 + nth);
            split(parts, buffer, length);
            OK(kind == 0   ? cairn_write_zeroes(queue, volume, offset, length, context)
               : kind == 1 ? cairn_discard(queue, volume, offset, length, context)
               : kind == 2 ? cairn_flush(queue, volume, context)
               : kind < 5  ? cairn_write(queue, volume, offset, buffer, length, context)
                           : cairn_writev(queue, volume, offset, parts, 3, context));
            if (kind != 2)
                memcpy(models[which] + offset, buffer, length);
        }
        FAILS(cairn_flush(queue, volumes[0], NULL), EAGAIN, "full");
        cairn_completion done[20];
        unsigned seen = 0;
        CHECK(cairn_queue_wait(queue, done, 20, 20, -1) == 16);
        for (int nth = 0; nth < 16; nth++)
            seen |= done[nth].result ? 0 : 1u << (uintptr_t)done[nth].context;
        CHECK(seen == 0xffff);
        expect_bytes(queue, volumes[0], 0, models[0], SPAN);
        split(parts, buffer, SPAN - 7);
        OK(cairn_readv(queue, volumes[1], 7, parts, 3, NULL));
        memset(parts, 0, sizeof parts);
        succeed(queue, 1);
        CHECK(!memcmp(buffer, models[1] + 7, SPAN - 7));
    }
    OK(cairn_volume_close(volumes[0]));
    OK(cairn_volume_close(volumes[1]));
    OK(cairn_queue_destroy(queue));
}

static void snapshots(void) {
    cairn_volume *volume = open_volume("a", CAIRN_VOLUME_WRITE), *snapshot;
    cairn_queue *queue = create_queue(1, 0);
    OK(cairn_write(queue, volume, 0, "first", 5, NULL));
    succeed(queue, 1);
    OK(system("\"$CAIRN\" snapshot create a@monday"));
    OK(cairn_write(queue, volume, 0, "later", 5, NULL));
    succeed(queue, 1);
    FAILS(cairn_volume_open(cluster, "a@monday", CAIRN_VOLUME_WRITE, &snapshot), EROFS, "clone");
    snapshot = open_volume("a@monday", 0);
    expect_bytes(queue, snapshot, 0, "first", 5);
    FAILS(cairn_discard(queue, snapshot, 0, 5, NULL), EROFS, "CAIRN_VOLUME_WRITE");
    OK(cairn_volume_close(snapshot));
    OK(cairn_volume_close(volume));
    OK(cairn_queue_destroy(queue));
}

static void errors(void) {
    cairn_cluster *other;
    cairn_volume *volume = open_volume("a", CAIRN_VOLUME_WRITE), *refused = volume;
    cairn_queue *queue = create_queue(4, 0), *foreign;
    cairn_completion done;
    char byte = 0;
    FAILS(cairn_connect("absent.toml", NULL, &other), EINVAL, "absent.toml");
    FAILS(cairn_connect(NULL, "not a name", &other), EINVAL, "holder");
    FAILS(cairn_connect(NULL, NULL, NULL), EINVAL, "`cluster` is NULL");
    FAILS(cairn_volume_open(cluster, "absent", 0, &refused), ENOENT, "absent");
    CHECK(refused == NULL);
    FAILS(cairn_volume_open(cluster, NULL, 0, &refused), EINVAL, "`name` is NULL");
    FAILS(cairn_volume_open(cluster, "a", 6, &refused), EINVAL, "flags 0x6");
    FAILS(cairn_volume_open(cluster, "a", CAIRN_VOLUME_WRITE, &refused), EBUSY, "share");
    FAILS(cairn_queue_create(cluster, 0, 0, &foreign), EINVAL, "depth");
    FAILS(cairn_queue_create(cluster, CAIRN_DEPTH_MAX + 1, 0, &foreign), EINVAL, "depth");
    FAILS(cairn_read(queue, NULL, 0, &byte, 1, NULL), EINVAL, "`volume` is NULL");
    FAILS(cairn_read(queue, volume, 0, NULL, 1, NULL), EINVAL, "NULL");
    FAILS(cairn_readv(queue, volume, 0, NULL, -1, NULL), EINVAL, "negative");
    FAILS(cairn_write(queue, volume, 0, &byte, CAIRN_TRANSFER_MAX + 1, NULL), EINVAL, "split");
    FAILS(cairn_queue_wait(queue, &done, 2, 1, -1), EINVAL, "`min`");
    FAILS(cairn_set_log(CAIRN_LOG_DEBUG + 1, NULL, NULL), EINVAL, "CAIRN_LOG");
    CHECK(cairn_queue_wait(queue, &done, 1, 1, -1) == 0);

    OK(cairn_connect(NULL, NULL, &other));
    FAILS(cairn_volume_open(other, "a", CAIRN_VOLUME_WRITE, &refused), EBUSY, "c-checks");
    OK(cairn_queue_create(other, CAIRN_DEPTH_MAX, 0, &foreign));
    cairn_disconnect(other);
    FAILS(cairn_flush(foreign, volume, NULL), EINVAL, "different connections");
    OK(cairn_queue_destroy(foreign));

    OK(cairn_read(queue, volume, UINT64_MAX, &byte, 1, &byte));
    done = next_completion(queue);
    CHECK(done.context == &byte && done.result == -ERANGE && strstr(done.message, "do not fit"));
    OK(cairn_write(queue, volume, 0, NULL, 0, NULL));
    succeed(queue, 1);
    OK(system("\"$CAIRN\" volume detach a --force"));
    OK(cairn_write(queue, volume, 0, &byte, 1, NULL));
    done = next_completion(queue);
    CHECK(done.result == -ESTALE && strstr(done.message, "attach"));
    OK(cairn_volume_close(volume));
    OK(cairn_queue_destroy(queue));
}

// Two queues are driven only when their descriptors say so. The volume's limit makes the writes
// wait for timers, and a reader of an empty segment waits for the thread that calls the masters.
static void event_loop(void) {
    cairn_volume *slow = open_volume("slow", CAIRN_VOLUME_WRITE), *empty = open_volume("empty", 0);
    cairn_queue *queues[] = {create_queue(40, 0), create_queue(40, 0)};
    struct pollfd polled[2];
    char zeros[2] = {1, 1};
    for (int nth = 0; nth < 2; nth++)
        polled[nth] = (struct pollfd){.fd = cairn_queue_fd(queues[nth]), .events = POLLIN};
    CHECK(polled[0].fd == cairn_queue_fd(queues[0]));
    for (int round = 0; round < 2; round++) {
        for (int nth = 0; nth < 2; nth++) {
            OK(cairn_read(queues[nth], empty, 0, &zeros[nth], 1, NULL));
            for (int write = 0; write < 39; write++)
                OK(cairn_write(queues[nth], slow, 4096 * write, "event", 5, NULL));
        }
        for (int left = 80; left;) {
            CHECK(poll(polled, 2, -1) > 0);
            for (int nth = 0; nth < 2; nth++) {
                cairn_completion done = {0};
                if (polled[nth].revents)
                    left -= cairn_queue_wait(queues[nth], &done, 0, 1, 0);
                OK(done.result);
            }
        }
        // Idle queues leave the loop alone.
        for (int runs = 0; poll(polled, 2, 100); runs++)
            CHECK(runs < 100 && !cairn_queue_wait(queues[0], NULL, 0, 0, 0) &&
                  !cairn_queue_wait(queues[1], NULL, 0, 0, 0));
    }
    CHECK(!zeros[0] && !zeros[1]);
    for (int nth = 0; nth < 2; nth++)
        OK(cairn_queue_destroy(queues[nth]));
    OK(cairn_volume_close(slow));
    OK(cairn_volume_close(empty));
}

struct worker {
    pthread_t thread;
    cairn_volume *volume;
    cairn_queue *foreign;
    char byte;
};

// Its destructor runs after those of the library's own thread-local variables.
static pthread_key_t queue_key;

static void finish_work(void *queue) {
    cairn_volume *volume = open_volume("a", 0);
    OK(cairn_flush(queue, volume, NULL));
    succeed(queue, 1);
    OK(cairn_queue_destroy(queue) || cairn_volume_close(volume));
}

static void *work(void *argument) {
    struct worker *worker = argument;
    FAILS(cairn_flush(worker->foreign, worker->volume, NULL), EPERM, "thread");
    FAILS(cairn_queue_wait(worker->foreign, NULL, 0, 0, 0), EPERM, "thread");
    FAILS(cairn_queue_destroy(worker->foreign), EPERM, "thread");
    cairn_queue *queue = create_queue(1, 0);
    OK(cairn_write(queue, worker->volume, worker->byte - 'a', &worker->byte, 1, NULL));
    succeed(queue, 1);
    OK(pthread_setspecific(queue_key, queue));
    return NULL;
}

static void threads(void) {
    cairn_volume *volume = open_volume("a", CAIRN_VOLUME_WRITE);
    cairn_queue *queue = create_queue(1, 0);
    struct worker workers[4];
    // The first may be key 0, whose destructor runs before that of Rust's own key.
    for (int nth = 0; nth < 2; nth++)
        OK(pthread_key_create(&queue_key, finish_work));
    for (size_t nth = 0; nth < COUNT(workers); nth++) {
        workers[nth] = (struct worker){.volume = volume, .foreign = queue, .byte = 'a' + nth};
        OK(pthread_create(&workers[nth].thread, NULL, work, &workers[nth]));
    }
    for (size_t nth = 0; nth < COUNT(workers); nth++)
        OK(pthread_join(workers[nth].thread, NULL));
    expect_bytes(queue, volume, 0, "abcd", 4);
    OK(cairn_queue_destroy(queue));
    OK(cairn_volume_close(volume));

    // The signal would end the process if one of the library's threads could take it.
    sigset_t set;
    int taken;
    OK(sigemptyset(&set) || sigaddset(&set, SIGUSR1) || pthread_sigmask(SIG_BLOCK, &set, NULL));
    OK(kill(getpid(), SIGUSR1));
    usleep(20000);
    OK(sigwait(&set, &taken));
}

static void closing(void) {
    cairn_volume *volume = open_volume("a", CAIRN_VOLUME_WRITE);
    cairn_queue *queue = create_queue(2, 0), *reader = create_queue(1, 0);
    char untouched = 7;
    OK(cairn_read(reader, volume, 0, &untouched, 1, NULL));
    FAILS(cairn_volume_close(volume), EBUSY, "in flight");
    OK(cairn_queue_destroy(reader));
    OK(cairn_write(queue, volume, 0, "kept", 4, NULL));
    succeed(queue, 1);
    CHECK(untouched == 7);

    cairn_queue *writer = create_queue(1, 0);
    OK(cairn_write(writer, volume, 0, "lost", 4, NULL));
    OK(cairn_queue_destroy(writer));
    FAILS(cairn_write(queue, volume, 0, "next", 4, NULL), ESTALE, "open it again");
    OK(cairn_volume_close(volume));
    volume = open_volume("a", CAIRN_VOLUME_WRITE);
    expect_bytes(queue, volume, 0, "kept", 4);
    OK(cairn_volume_close(volume));
    OK(cairn_queue_destroy(queue));
    OK(cairn_volume_close(NULL) || cairn_queue_destroy(NULL));
}

// Has the test do something to the cluster, and waits until it has.
static void ask(const char *request) {
    printf("%s\n", request);
    fflush(stdout);
    while (access(request, F_OK))
        usleep(10000);
}

static void count_line(void *lines, int level, const char *line) {
    if (level == CAIRN_LOG_INFO && strstr(line, "a link broke") && strstr(line, " peer="))
        ++*(atomic_int *)lines;
}

// A queue is left alone while it asks the masters about an owner that has died.
// Another queue must find the new owner meanwhile, and the first must recover when its turn comes.
static void unpolled(void) {
    static atomic_int lines;
    OK(cairn_set_log(CAIRN_LOG_INFO, count_line, &lines));
    cairn_volume *volume = open_volume("demo", CAIRN_VOLUME_WRITE);
    cairn_queue *idle = create_queue(1, 0), *busy = create_queue(1, 0);
    cairn_completion done;
    OK(cairn_write(idle, volume, 0, "one", 3, NULL));
    succeed(idle, 1);
    ask("pause-masters-and-kill-owner");
    OK(cairn_write(idle, volume, 0, "two", 3, NULL));
    CHECK(cairn_queue_wait(idle, &done, 1, 1, 300000000) == 0);
    ask("resume-masters");
    OK(cairn_write(busy, volume, 3, "three", 5, NULL));
    succeed(busy, 1);

    // The heartbeat brings the size, though no queue runs.
    OK(system("\"$CAIRN\" volume resize demo --size 2G"));
    while (cairn_volume_size(volume) != 2048ull * MIB)
        usleep(10000);
    succeed(idle, 1);
    expect_bytes(busy, volume, 0, "twothree", 8);
    CHECK(lines > 0);
    OK(cairn_queue_destroy(idle) || cairn_queue_destroy(busy) || cairn_volume_close(volume));
}

int main(int count, char **names) {
    const struct {
        const char *name;
        void (*run)(void);
    } all[] = {{"data", data},       {"snapshots", snapshots}, {"errors", errors},
               {"threads", threads}, {"closing", closing},     {"event_loop", event_loop},
               {"unpolled", unpolled}};
    OK(cairn_connect(NULL, "c-checks", &cluster));
    for (int nth = 1; nth < count; nth++) {
        size_t at = 0;
        while (strcmp(all[at].name, names[nth]))
            CHECK(++at < COUNT(all));
        all[at].run();
    }
    cairn_disconnect(cluster);
    printf("libcairn %s\n", cairn_version());
    return 0;
}
