//! Which thread mounts each disk, and which other threads read it.

use cairn_protocol::wire::Readers;

/// A ChunkServer's threads, by their NUMA nodes. All are `None` where the nodes do not matter.
pub(crate) struct Threads(Vec<Option<u32>>);

impl Threads {
    pub fn new(count: usize, nodes: &[u32]) -> Self {
        Self((0..count).map(|thread| nodes.get(thread).copied()).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The thread for one more of `disk_count` disks, after those that went to `taken`. It is on the
    /// disk's node, unless all threads there have their share of the disks.
    pub fn choose(&self, taken: &[usize], disk_count: usize, node: Option<u32>) -> usize {
        let share = disk_count.div_ceil(self.0.len());
        let rank = |&thread: &usize| {
            let load = taken.iter().filter(|&&it| it == thread).count();
            (load >= share, self.0[thread] != node, load)
        };
        (0..self.0.len()).min_by_key(rank).expect("there is a thread")
    }

    /// The thread for each of the disks, which are on these nodes.
    pub fn choose_all(&self, nodes: &[Option<u32>]) -> Vec<usize> {
        let mut taken = Vec::new();
        for &node in nodes {
            taken.push(self.choose(&taken, nodes.len(), node));
        }
        taken
    }

    /// The readers of each of the disks that `taken` have mounted. The other threads spread evenly
    /// over the disks that are mounted on their own node, and then over the rest.
    pub fn readers(&self, taken: &[usize]) -> Vec<Vec<u8>> {
        let mut readers = vec![Vec::new(); taken.len()];
        let free = (0..=u8::MAX).take(self.0.len()).filter(|&it| !taken.contains(&it.into()));
        let mut left: Vec<_> = free.collect();
        for must_be_near in [true, false] {
            left.retain(|&thread| {
                let is_near = |disk: usize| self.0[taken[disk]] == self.0[usize::from(thread)];
                let fits = |&disk: &usize| {
                    readers[disk].len() < Readers::MAX && (is_near(disk) || !must_be_near)
                };
                let disk = (0..taken.len()).filter(fits).min_by_key(|&disk| readers[disk].len());
                disk.map(|disk| readers[disk].push(thread)).is_none()
            });
        }
        readers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_go_to_threads_of_their_node_within_an_even_share() {
        let (a, b) = (Some(0), Some(1));
        for (count, nodes, disks, expected) in [
            (2, &[][..], &[None; 5][..], &[0, 1, 0, 1, 0][..]),
            (4, &[0, 0, 1, 1], &[b, a, b], &[2, 0, 3]),
            (4, &[0, 0, 1, 1], &[a, a, a, a, b, b, b, b], &[0, 1, 0, 1, 2, 3, 2, 3]),
            (2, &[0, 1], &[b, b, b, b], &[1, 1, 0, 0]),
            (3, &[0, 0, 1], &[None, b, Some(7)], &[0, 2, 1]),
        ] {
            assert_eq!(Threads::new(count, nodes).choose_all(disks), expected, "{disks:?}");
        }
    }

    #[test]
    fn threads_without_a_disk_read_one_of_their_node_if_they_can() {
        for (count, nodes, taken, expected) in [
            (2, &[][..], &[0, 1, 0][..], &[&[][..], &[], &[]][..]),
            (5, &[], &[0, 1], &[&[2, 4], &[3]]),
            (12, &[], &[3], &[&[0, 1, 2, 4, 5, 6, 7]]),
            (6, &[0, 0, 0, 1, 1, 2], &[0, 3], &[&[1, 2], &[4, 5]]),
            (10, &[0, 0, 1, 1, 1, 1, 1, 1, 1, 1], &[2], &[&[3, 4, 5, 6, 7, 8, 9]]),
            (3, &[], &[], &[]),
        ] {
            assert_eq!(Threads::new(count, nodes).readers(taken), expected, "{taken:?}");
        }
    }

    #[test]
    fn each_of_twelve_disks_gets_four_of_forty_eight_threads_on_its_node() {
        let nodes: Vec<_> = (0..48).map(|thread| thread / 24).collect();
        let disks: Vec<_> = (0..12).map(|disk| Some(disk % 2)).collect();
        let threads = Threads::new(48, &nodes);
        let taken = threads.choose_all(&disks);
        for ((disk, &thread), readers) in disks.iter().zip(&taken).zip(threads.readers(&taken)) {
            let all = readers.into_iter().map(usize::from).chain([thread]);
            assert_eq!(all.map(|it| Some(nodes[it])).collect::<Vec<_>>(), [*disk; 4]);
        }
    }
}
