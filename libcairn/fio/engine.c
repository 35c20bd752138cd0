// fio's engine for Cairn. scripts/fio-engine builds it, and docs/guide/fio.md is its manual.
//
// Each job has a queue. The jobs share connections and volumes, since a volume has one attachment.
//
// There is no commit hook: fio commits every request by itself, whereas the requests that are
// queued by the time that fio has to wait all leave together.

#include <cairn.h>

#include "fio.h"
#include "optgroup.h"

extern const char fio_version_string[];

struct options {
    // fio keeps a pointer of its own here.
    void *reserved;
    char *config;
    char *volume;
    char *holder;
    unsigned int spin;
};

#define OPTION(option, field, kind, text)                                                          \
    .name = option, .lname = option, .off1 = offsetof(struct options, field), .type = kind,        \
    .help = text, .category = FIO_OPT_C_ENGINE, .group = FIO_OPT_G_INVALID

static struct fio_option options[] = {
    {OPTION("cairn_config", config, FIO_OPT_STR_STORE, "The cluster's cairn.toml")},
    {OPTION("volume", volume, FIO_OPT_STR_STORE, "The volume; without it, each file names one")},
    {OPTION("cairn_holder", holder, FIO_OPT_STR_STORE, "The name that volumes are attached under")},
    {OPTION("cairn_spin", spin, FIO_OPT_BOOL, "Poll for a moment before sleeping"), .def = "1"},
    {.name = NULL},
};

// A volume is open while a running job uses it. fio never cleans up after a job that it did not
// start, so one that was opened any earlier could stay attached.
struct volume {
    struct volume *next;
    char *name;
    uint64_t size;
    // Guards the two below, so that jobs attach different volumes at the same time.
    pthread_mutex_t lock;
    cairn_volume *handle;
    unsigned users;
};

// A connection lasts until fio exits.
struct connection {
    struct connection *next;
    char *config;
    char *holder;
    cairn_cluster *cluster;
    struct volume *volumes;
};

// Guards the lists of connections and volumes, and the count of jobs. No I/O takes it.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct connection *connections;
static unsigned jobs_attaching;
static pthread_cond_t all_attached = PTHREAD_COND_INITIALIZER;

struct job {
    struct connection *connection;
    cairn_queue *queue;
    // One for each of the job's files, which fio frees before it cleans up.
    struct volume **volumes;
    size_t volume_count;
    // So that a job which continues after errors does not log each.
    int logged_error;
    // fio asks for one completion at a time. Those from `first` to `next` are being given to it,
    // and those from there to `end` wait for its next calls.
    unsigned first, next, end;
    cairn_completion completions[];
};

// Reports the library's latest failure, which ends the job.
static int fail(struct thread_data *td, const char *what, int result) {
    log_err("cairn: %s: %s\n", what, cairn_error());
    td_verror(td, -result, "libcairn");
    return 1;
}

static void *allocated(void *memory) {
    if (!memory) {
        log_err("cairn: out of memory\n");
        abort();
    }
    return memory;
}

static struct connection *find_connection(struct thread_data *td) {
    const struct options *given = td->eo;
    const char *config = given->config ? given->config : "";
    const char *holder = given->holder ? given->holder : "";
    for (struct connection *known = connections; known; known = known->next)
        if (!strcmp(known->config, config) && !strcmp(known->holder, holder))
            return known;
    cairn_cluster *cluster;
    int result = cairn_connect(given->config, given->holder, &cluster);
    if (result) {
        fail(td, "cairn_config", result);
        return NULL;
    }
    struct connection *added = allocated(malloc(sizeof *added));
    *added = (struct connection){.next = connections, .cluster = cluster};
    added->config = allocated(strdup(config));
    added->holder = allocated(strdup(holder));
    return connections = added;
}

static struct volume *find_volume(struct thread_data *td, struct connection *connection,
                                  const struct fio_file *file) {
    const struct options *given = td->eo;
    const char *name = given->volume ? given->volume : file->file_name;
    for (struct volume *known = connection->volumes; known; known = known->next)
        if (!strcmp(known->name, name))
            return known;
    struct volume *added = allocated(malloc(sizeof *added));
    *added = (struct volume){.next = connection->volumes, .name = allocated(strdup(name))};
    pthread_mutex_init(&added->lock, NULL);
    return connection->volumes = added;
}

static int learn_size(struct thread_data *td, struct connection *connection,
                      struct volume *volume) {
    const struct options *given = td->eo;
    cairn_volume *handle;
    int result = cairn_volume_open(connection->cluster, volume->name, 0, &handle);
    if (result == -ENOENT && !given->volume)
        log_err("cairn: without --volume, the job's files name its volumes\n");
    if (result)
        return fail(td, volume->name, result);
    volume->size = cairn_volume_size(handle);
    cairn_volume_close(handle);
    return 0;
}

// Makes the job a user of the file's volume. Readers attach too, as a guest does: the holder knows
// which segments are empty without asking the masters, and is bound by the volume's limits.
static int use_volume(struct thread_data *td, struct fio_file *file) {
    struct job *job = td->io_ops_data;
    if (FILE_ENG_DATA(file))
        return 0;
    pthread_mutex_lock(&lock);
    struct volume *volume = find_volume(td, job->connection, file);
    pthread_mutex_unlock(&lock);
    bool changes = td_write(td) || td_trim(td);
    bool attaches = changes || !(read_only || strchr(volume->name, '@'));
    int result = 0;
    pthread_mutex_lock(&volume->lock);
    if (!volume->handle)
        result = cairn_volume_open(job->connection->cluster, volume->name,
                                   attaches ? CAIRN_VOLUME_WRITE : 0, &volume->handle);
    if (!result) {
        volume->users++;
        size_t bytes = (job->volume_count + 1) * sizeof *job->volumes;
        job->volumes = allocated(realloc(job->volumes, bytes));
        job->volumes[job->volume_count++] = volume;
        FILE_SET_ENG_DATA(file, volume->handle);
    }
    pthread_mutex_unlock(&volume->lock);
    if (result && attaches && !changes)
        log_err("cairn: with --readonly, fio reads a volume without attaching it\n");
    return result ? fail(td, volume->name, result) : 0;
}

// Returns once the jobs that started with this one have their volumes too. Otherwise it would be
// measured for a while without their load.
static int use_all_volumes(struct thread_data *td) {
    pthread_mutex_lock(&lock);
    jobs_attaching++;
    pthread_mutex_unlock(&lock);
    int failed = 0;
    for (unsigned nth = 0; nth < td->files_index && !failed; nth++)
        failed = use_volume(td, td->files[nth]);
    pthread_mutex_lock(&lock);
    if (!--jobs_attaching)
        pthread_cond_broadcast(&all_attached);
    while (jobs_attaching && !failed)
        pthread_cond_wait(&all_attached, &lock);
    pthread_mutex_unlock(&lock);
    return failed;
}

// fio calls this on its main thread before it starts any job, unless create_serialize=0.
static int engine_setup(struct thread_data *td) {
    // Processes could not share an attachment, and a fork loses the library's threads.
    td->o.use_thread = 1;
    if (!td->files_index && !td->o.read_iolog_file) {
        log_err("cairn: fio has left a copy of the job without files; put $jobnum in "
                "filename_format, or list the volumes in filename\n");
        td_verror(td, EINVAL, "filename_format");
        return 1;
    }
    pthread_mutex_lock(&lock);
    struct connection *connection = find_connection(td);
    int failed = !connection;
    for (unsigned nth = 0; nth < td->files_index && !failed; nth++) {
        struct volume *volume = find_volume(td, connection, td->files[nth]);
        if (!volume->size)
            failed = learn_size(td, connection, volume);
        td->files[nth]->real_file_size = volume->size;
    }
    pthread_mutex_unlock(&lock);
    return failed;
}

// This and the other hooks run on the job's thread. Attaching here keeps it out of the job's time.
static int engine_init(struct thread_data *td) {
    const struct options *given = td->eo;
    if (!td->o.use_thread) {
        log_err("cairn: jobs must be threads, to share their volumes' attachments; add --thread\n");
        td_verror(td, EINVAL, "thread");
        return 1;
    }
    struct job *job = allocated(calloc(1, sizeof *job + td->o.iodepth * sizeof *job->completions));
    td->io_ops_data = job;
    pthread_mutex_lock(&lock);
    job->connection = find_connection(td);
    pthread_mutex_unlock(&lock);
    if (!job->connection)
        return 1;
    int result = cairn_queue_create(job->connection->cluster, td->o.iodepth,
                                    given->spin ? CAIRN_QUEUE_SPIN : 0, &job->queue);
    return result ? fail(td, "cannot create a queue", result) : use_all_volumes(td);
}

static void engine_cleanup(struct thread_data *td) {
    struct job *job = td->io_ops_data;
    if (!job)
        return;
    cairn_queue_destroy(job->queue);
    for (size_t nth = 0; nth < job->volume_count; nth++) {
        struct volume *volume = job->volumes[nth];
        pthread_mutex_lock(&volume->lock);
        if (!--volume->users) {
            int result = cairn_volume_close(volume->handle);
            if (result)
                fail(td, volume->name, result);
            volume->handle = NULL;
        }
        pthread_mutex_unlock(&volume->lock);
    }
    free(job->volumes);
    free(job);
}

static enum fio_q_status engine_queue(struct thread_data *td, struct io_u *io) {
    struct job *job = td->io_ops_data;
    cairn_volume *volume = FILE_ENG_DATA(io->file);
    int result;
    fio_ro_check(td, io);
    if (io->ddir == DDIR_READ)
        result = cairn_read(job->queue, volume, io->offset, io->xfer_buf, io->xfer_buflen, io);
    else if (io->ddir == DDIR_WRITE)
        result = cairn_write(job->queue, volume, io->offset, io->xfer_buf, io->xfer_buflen, io);
    else if (io->ddir == DDIR_TRIM)
        result = cairn_discard(job->queue, volume, io->offset, io->xfer_buflen, io);
    else if (ddir_sync(io->ddir))
        result = cairn_flush(job->queue, volume, io);
    else
        return FIO_Q_COMPLETED;
    if (!result)
        return FIO_Q_QUEUED;
    io->error = -result;
    fail(td, "cannot submit a request", result);
    return FIO_Q_COMPLETED;
}

static void note_failure(struct job *job, const cairn_completion *completion) {
    struct io_u *io = completion->context;
    io->error = -completion->result;
    if (job->logged_error != completion->result)
        log_err("cairn: %s\n", completion->message);
    job->logged_error = completion->result;
}

static int engine_getevents(struct thread_data *td, unsigned min, unsigned max,
                            const struct timespec *timeout) {
    struct job *job = td->io_ops_data;
    unsigned left = job->end - job->next;
    if (!left || left < min) {
        memmove(job->completions, job->completions + job->next, left * sizeof *job->completions);
        job->next = 0;
        job->end = left;
        int64_t timeout_ns = timeout ? timeout->tv_sec * 1000000000LL + timeout->tv_nsec : -1;
        int count = cairn_queue_wait(job->queue, job->completions + left, min - left,
                                     td->o.iodepth - left, timeout_ns);
        if (count < 0) {
            fail(td, "cannot wait", count);
            return count;
        }
        for (; count; count--, job->end++)
            if (job->completions[job->end].result)
                note_failure(job, &job->completions[job->end]);
    }
    job->first = job->next;
    job->next = job->end - job->first > max ? job->first + max : job->end;
    return job->next - job->first;
}

static struct io_u *engine_event(struct thread_data *td, int nth) {
    struct job *job = td->io_ops_data;
    return job->completions[job->first + nth].context;
}

// With unlink=1, fio would otherwise delete a local file that has the volume's name.
static int engine_unlink(struct thread_data *td, struct fio_file *file) {
    (void)td, (void)file;
    return 0;
}

static struct ioengine_ops engine = {
    .name = "cairn",
    .version = FIO_IOOPS_VERSION,
    .flags = FIO_DISKLESSIO | FIO_NODISKUTIL | FIO_NOEXTEND | FIO_NO_OFFLOAD,
    .options = options,
    .option_struct_size = sizeof(struct options),
    .setup = engine_setup,
    .init = engine_init,
    .cleanup = engine_cleanup,
    // A replayed log may add files after the job has begun.
    .open_file = use_volume,
    .unlink_file = engine_unlink,
    .queue = engine_queue,
    .getevents = engine_getevents,
    .event = engine_event,
};

// fio checks only the version of the hooks, but its other structures change with most releases.
void get_ioengine(struct ioengine_ops **loaded) {
    if (strcmp(fio_version_string, BUILT_FOR_FIO)) {
        log_err("cairn: this engine was built for %s, not for %s; run scripts/fio-engine again\n",
                BUILT_FOR_FIO, fio_version_string);
        return;
    }
    *loaded = &engine;
}
