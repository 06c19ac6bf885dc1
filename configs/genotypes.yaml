# Population structure from .bed, .pgen, .bgen or VCF Zarr. All but the last need the extra `genotypes`.
# Paths are relative to this file. docs/inputs.md describes the formats, and docs/genotypes.md the steps.
input: ../data/cohort/chr*.bed  # chromosomes are joined along the variants
output: ../results/ancestry.zarr

# select:
#   chromosome: {start: 1, stop: 22}
# exclude:
#   regions: ../data/cohort/long-range-ld.txt  # chromosome, first and last position
#   sample: {file: ../data/cohort/related.txt}  # one ID a line, or PLINK's FID and IID
# max_missing: 0.02
# min_maf: 0.01
# prune: {window: 200kb, r2: 0.2}

scale: binomial  # divide by sqrt(2p(1-p)), as plink2 --pca does
missing: mean  # a missing call counts as the variant's mean

n_components: 10
