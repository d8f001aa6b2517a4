//! Hands out the rows of a KV cache, and counts the sequences that share each.

/// Attention skips a block of this many cells if the mask hides it all, so a sequence fills a page before the next.
const PAGE: usize = 64;

#[derive(Debug)]
pub(super) struct Cells {
    owners: Vec<u16>,
    /// The cells in use in each page.
    used: Vec<u8>,
    free: usize,
}

impl Cells {
    pub(super) fn new(count: usize) -> Cells {
        debug_assert!(count.is_multiple_of(PAGE));
        Cells { owners: vec![0; count], used: vec![0; count / PAGE], free: count }
    }

    pub(super) fn free(&self) -> usize {
        self.free
    }

    /// A cell for the token after the one in `previous`. There must be a free one.
    pub(super) fn take(&mut self, previous: Option<u32>) -> u32 {
        let next = previous.map(|cell| cell as usize + 1).filter(|next| next % PAGE > 0 && self.owners[*next] == 0);
        let cell = next.unwrap_or_else(|| {
            // The lowest empty page keeps attention short.
            let page = (0..self.used.len()).min_by_key(|&page| self.used[page]).unwrap_or(0);
            (page * PAGE..self.owners.len()).find(|&cell| self.owners[cell] == 0).expect("room was checked")
        });
        self.owners[cell] = 1;
        self.used[cell / PAGE] += 1;
        self.free -= 1;
        cell as u32
    }

    pub(super) fn share(&mut self, cells: &[u32]) {
        cells.iter().for_each(|&cell| self.owners[cell as usize] += 1);
    }

    pub(super) fn release(&mut self, cells: &[u32]) {
        for cell in cells.iter().map(|&cell| cell as usize) {
            self.owners[cell] -= 1;
            if self.owners[cell] == 0 {
                self.used[cell / PAGE] -= 1;
                self.free += 1;
            }
        }
    }
}
