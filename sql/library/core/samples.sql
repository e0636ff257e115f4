-- The samples of the batches in which incidents began.

-- One row per sample of an incident's batches, for up to 4,096 samples. Those of the batch at fault come first.
CREATE OR REPLACE VIEW samples AS
SELECT
    i.dump,
    i.incident,  -- As in incidents.
    coalesce(s.step, i.step) AS step,  -- The step that trained on it. A spike may have the samples of several.
    i.worker,
    s.sample,  -- The position within its batch, from 0. NULL for a row of the dataset that went into the batch, but
        -- cannot be found in it, as when the batch is packed.
    s.dataset_index,  -- The sample's index in dataset; NULL if it is not known.
    s.loss,  -- The sample's own loss in the replay; NULL if the loss is not a sum or a mean over samples.
    s.batch,  -- The number of its batch in the epoch. A step that accumulates gradients has several.
    s.dataset,  -- The program's name for the dataset, tensor or array that dataset_index is an index of. For a Subset
        -- or a ConcatDataset it is the dataset beneath.
    s.fields  -- The sample's texts, cut to 200 characters, and its ids, by name; NULL if values were not kept.
FROM stored_samples s
JOIN _core_numbered_incidents() i USING (part_id, number);
