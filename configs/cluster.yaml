# The job of docker-compose.yml: from S3 to S3, on its cluster. The store's address and credentials
# come from the environment (AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY).
input: s3://pca/sst.zarr
output: s3://pca/sst-pca.zarr
overwrite: true

n_components: 10
weights: coslat
