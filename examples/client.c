// Uses a volume from C: writes to it and reads it back, from an event loop.
//
// It overwrites the volume's first bytes, so give it one to play with:
//
//     cairn volume create scratch --size 1G
//     cc -o client client.c $(pkg-config --cflags --libs cairn)
//     ./client ~/.local/share/cairn/dev/cairn.toml scratch

#include <cairn.h>
#include <poll.h>
#include <stdio.h>

// Returns what a call of the library returned, after reporting a failure.
static int checked(int result) {
    if (result < 0)
        fprintf(stderr, "%s\n", cairn_error());
    return result;
}

// Waits for one request. A real program would poll its other descriptors here too.
static int complete(cairn_queue *queue) {
    struct pollfd polled = {.fd = checked(cairn_queue_fd(queue)), .events = POLLIN};
    cairn_completion done;
    int count = polled.fd < 0 ? polled.fd : 0;
    while (count == 0) {
        poll(&polled, 1, -1);
        count = checked(cairn_queue_wait(queue, &done, 0, 1, 0));
    }
    if (count < 0)
        return count;
    if (done.result)
        fprintf(stderr, "%s\n", done.message);
    return done.result;
}

int main(int count, char **words) {
    if (count != 3) {
        fputs("usage: client CONFIG VOLUME\n", stderr);
        return 2;
    }
    cairn_cluster *cluster = NULL;
    cairn_volume *volume = NULL;
    cairn_queue *queue = NULL;
    char text[6] = "";
    int failed = checked(cairn_connect(words[1], NULL, &cluster)) ||
                 checked(cairn_volume_open(cluster, words[2], CAIRN_VOLUME_WRITE, &volume)) ||
                 checked(cairn_queue_create(cluster, 32, 0, &queue)) ||
                 checked(cairn_write(queue, volume, 0, "hello", 5, NULL)) || complete(queue) ||
                 checked(cairn_read(queue, volume, 0, text, 5, NULL)) || complete(queue);
    if (!failed)
        printf("%s holds \"%s\"\n", words[2], text);

    // A program that exits without closing its volume leaves it attached.
    cairn_queue_destroy(queue);
    failed |= checked(cairn_volume_close(volume)) < 0;
    cairn_disconnect(cluster);
    return failed;
}
