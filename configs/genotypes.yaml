# Population structure from .bed, .pgen, .bgen or VCF Zarr. All but the last need the extra `genotypes`.
# Filter by allele frequency and prune for linkage first, as for any PCA of genotypes.
# Paths are relative to this file. docs/inputs.md describes the formats.
input: ../data/cohort/chr*.bed  # chromosomes are joined along the variants
output: ../results/ancestry.zarr

# select:
#   sample: {file: ../data/cohort/unrelated.txt}  # one ID a line, or PLINK's FID and IID
#   variant: {file: ../data/cohort/pruned.prune.in}
#   chromosome: {start: 1, stop: 22}

scale: binomial  # divide by sqrt(2p(1-p)), as plink2 --pca does
missing: mean  # a missing call counts as the variant's mean

n_components: 10
