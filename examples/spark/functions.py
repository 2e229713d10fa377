"""Decodes recordings or shards on a Spark cluster, and adds up their function counts.

    spark-submit functions.py OUT INPUT...

Every worker needs pt-decode, and must see the inputs and OUT at the same paths.
"""
import argparse
import os
import subprocess

from pyspark.sql import SparkSession

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("out", type=os.path.abspath, help="the folder for the tables")
parser.add_argument("inputs", type=os.path.abspath, nargs="+", help="recordings or shards")
parser.add_argument("--pt-decode", default="pt-decode", help="where it is on the workers")
args = parser.parse_args()


def decode(task):
    """Writes one input's tables, and returns their folder. A task that is retried replaces them."""
    number, path = task
    folder = f"{args.out}/tables/{number}"
    # Spark runs a task on each core, and the function counts need none of the rows of calls.
    options = ["--format", "tables", "--jobs", "1", "--max-depth", "1", "-o", folder]
    done = subprocess.run([args.pt_decode, path, *options], capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return folder


spark = SparkSession.builder.appName("ptpipe").getOrCreate()
tasks = spark.sparkContext.parallelize(list(enumerate(args.inputs)), len(args.inputs))
folders = tasks.map(decode).collect()

for table in ("functions", "gaps"):
    paths = [f"file://{folder}/{table}.parquet" for folder in folders]
    spark.read.parquet(*paths).createOrReplaceTempView(table)
totals = spark.sql("""
    SELECT name, module, sum(instructions) AS instructions, sum(calls) AS calls
    FROM functions GROUP BY name, module ORDER BY instructions DESC
""")
totals.write.mode("overwrite").parquet(f"file://{args.out}/functions")
totals.show(truncate=False)
spark.sql("SELECT cause, count(*) AS gaps FROM gaps GROUP BY cause").show()
